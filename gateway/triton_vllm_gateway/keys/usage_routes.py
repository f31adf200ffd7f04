"""`GET /usage`."""

import csv
import io
from dataclasses import dataclass
from datetime import date
from typing import Any

from starlette.responses import Response

from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.responses import json_response
from triton_vllm_gateway.http.routing import Operation
from triton_vllm_gateway.keys import usage
from triton_vllm_gateway.keys.accounts import Accounts
from triton_vllm_gateway.store.database import Database
from triton_vllm_gateway.store.deployment import Deployment
from triton_vllm_protocol.values import one_of, read_fields, refusal


def _day(name: str, value: Any) -> date:
    try:
        return date.fromisoformat(value)
    except ValueError:
        raise refusal(name, "a day, such as 2026-01-31", value) from None


def _label(name: str, value: Any) -> str:
    if not value.isprintable():
        raise refusal(name, "a name", value)
    return str(value)


@dataclass
class UsageApi:
    database: Database
    deployment: Deployment
    accounts: Accounts

    def operations(self) -> list[Operation]:
        summary = "Requests and tokens by day, key and model. Takes start, end, key, model, format"
        return [Operation("GET", "/usage", self._report, summary)]

    async def _report(self, request: ApiRequest) -> Response:
        readers = {"start": _day, "end": _day, "key": _label, "model": _label}
        given = dict(request.query_params)
        query = read_fields("the query", given, readers | {"format": one_of("json", "csv")})
        equal = [(name, query[name]) for name in ("key", "model") if name in query]
        if not request.key.admin:
            equal.append(("key", request.key.name))
        owner = await self.deployment.owner(request.key.owner)
        await self.accounts.save()
        days = query.get("start", date.min), query.get("end", date.max)
        rows = await self.database.read(usage.report, owner, *days, equal)
        accepted = "csv" if "text/csv" in request.headers.get("accept", "") else "json"
        if query.get("format", accepted) == "json":
            return json_response({"data": rows})
        saved_as = {"content-disposition": 'attachment; filename="usage.csv"'}
        return Response(_as_csv(rows), headers=saved_as, media_type="text/csv")


def _as_csv(rows: list[dict[str, Any]]) -> str:
    writer = csv.DictWriter(text := io.StringIO(), usage.LABELS + usage.COUNTS)
    writer.writeheader()
    for row in rows:
        is_formula = row["model"].startswith(tuple("=+-@\t\r"))  # no key's name starts so
        writer.writerow(row | {"model": "'" * is_formula + row["model"]})
    return text.getvalue()

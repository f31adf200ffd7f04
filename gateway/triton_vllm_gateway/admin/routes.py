"""The `/admin` routes for keys and aliases."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, Final

from starlette.responses import Response

from triton_vllm_gateway.admin import aliases, journal
from triton_vllm_gateway.admin.publisher import Publisher
from triton_vllm_gateway.api import Api
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.responses import json_response
from triton_vllm_gateway.http.routing import Operation
from triton_vllm_gateway.keys import changes
from triton_vllm_gateway.keys.changes import model_name
from triton_vllm_gateway.keys.ring import KeyRing
from triton_vllm_gateway.names import Alias
from triton_vllm_gateway.store.database import Database
from triton_vllm_gateway.store.deployment import Deployment
from triton_vllm_gateway.store.tables import Owner
from triton_vllm_protocol.errors import InvalidArgumentError, TritonVLLMError
from triton_vllm_protocol.values import (
    brief,
    integer,
    json_object,
    list_of,
    read_fields,
    refusal,
    suggest,
)

FOLLOW_SECONDS: Final = 0.5
"""How often each gateway reads the aliases and adapters."""
MAX_TARGETS: Final = 64

Route = tuple[str, str, Callable[[ApiRequest], Awaitable[Any]], str]
"""A method, a path under `/admin`, a handler that returns JSON, and a summary."""


@dataclass
class AdminApi(Api):
    database: Database
    deployment: Deployment
    keys: KeyRing
    publisher: Publisher

    def _operations(self, routes: Iterable[Route], uploads: bool = False) -> list[Operation]:
        def operation(method: str, path: str, handler: Any, summary: str) -> Operation:
            async def answer(request: ApiRequest) -> Response:
                return json_response(await handler(request))

            return Operation(
                method, f"/admin{path}", answer, summary, uploads=uploads, for_admins=True
            )

        return [operation(*route) for route in routes]

    async def _owner(self, request: ApiRequest) -> Owner:
        return await self.deployment.owner(request.key.owner)

    async def _spread(self) -> None:
        """So that a change holds, when its reply comes, for the other workers and gateways too."""
        await self.publisher.follow_database()
        await asyncio.sleep(1.5 * FOLLOW_SECONDS)


class KeysApi(AdminApi):
    def operations(self) -> list[Operation]:
        return self._operations(
            [
                ("GET", "/keys", self._list, "Every named key"),
                ("POST", "/keys", self._add, "Add one, with a name and settings. Gives its secret"),
                ("POST", "/keys/{name}", self._set, "Change its settings. A null removes a limit"),
                ("POST", "/keys/{name}/rotate", self._rotate, "Replace its secret"),
                ("DELETE", "/keys/{name}", self._revoke, "Revoke it"),
                ("GET", "/changes", self._changes, "The last 1,000 changes, and who made them"),
            ]
        )

    async def _list(self, request: ApiRequest) -> Any:
        await self.accounts.save()
        return await self.database.read(changes.show)

    async def _add(self, request: ApiRequest) -> Any:
        given = await request.fields()
        return await self._write(changes.add, request.key.name, given.pop("name", None), given)

    async def _set(self, request: ApiRequest) -> Any:
        name, given = request.path_params["name"], await request.fields()
        return await self._write(changes.change, request.key.name, name, given)

    async def _rotate(self, request: ApiRequest) -> Any:
        return await self._write(changes.rotate, request.key.name, request.path_params["name"])

    async def _revoke(self, request: ApiRequest) -> Any:
        return await self._write(changes.revoke, request.key.name, request.path_params["name"])

    async def _changes(self, request: ApiRequest) -> Any:
        return await self.database.read(journal.show)

    async def _write(self, change: Callable[..., Any], *arguments: Any) -> Any:
        changed = await self.database.write(change, *arguments)
        await self.keys.catch_up()
        return changed


class AliasesApi(AdminApi):
    def operations(self) -> list[Operation]:
        about = "Set one. Takes targets, which maps names to weights, and a list of fallbacks"
        return self._operations(
            [
                ("GET", "/aliases", self._list, "The aliases"),
                ("POST", "/aliases/{name:path}", self._set, about),
                ("DELETE", "/aliases/{name:path}", self._remove, "Remove it"),
            ]
        )

    async def _list(self, request: ApiRequest) -> Any:
        await self.catalog.freshen()
        await self.publisher.follow_database()
        return {"data": [self._describe(each) for _, each in sorted(self.catalog.aliases.items())]}

    async def _set(self, request: ApiRequest) -> Any:
        readers = {"targets": _weights, "fallbacks": list_of(model_name, MAX_TARGETS)}
        given = read_fields("an alias", await request.fields(), readers)
        name = model_name("name", request.path_params["name"])
        alias = Alias(name, _weights("targets", given.get("targets")), given.get("fallbacks", []))
        await self._check(alias)
        await self.database.write(aliases.put, request.key.name, await self._owner(request), alias)
        await self._spread()
        return self._describe(alias)

    async def _remove(self, request: ApiRequest) -> Any:
        name, owner = model_name("name", request.path_params["name"]), await self._owner(request)
        await self.database.write(aliases.remove, request.key.name, owner, name)
        await self._spread()
        return {"name": name, "deleted": True}

    async def _check(self, alias: Alias) -> None:
        try:
            await self.catalog.refresh()
        except TritonVLLMError:  # an outage is just when a name may need another meaning
            if not self.catalog.targets:
                raise
        served = self.catalog.targets
        for name in (*alias.targets, *alias.fallbacks):
            if name not in served:
                hint = ", but an alias" if name in self.catalog.aliases else suggest(name, served)
                raise InvalidArgumentError(f"{brief(name)} is no model or adapter{hint}")
        first, *others = alias.meanings(served)
        if other := next((t for t in others if first.status.task not in t.status.tasks), None):
            raise InvalidArgumentError(f"{other.name!r} cannot do the task of {first.name!r}")

    def _describe(self, alias: Alias) -> dict[str, Any]:
        names = (*alias.targets, *alias.fallbacks)
        missing = [name for name in names if name not in self.catalog.targets]
        shown = {"name": alias.name, "targets": alias.targets, "fallbacks": alias.fallbacks}
        return shown | {"missing": missing}


def _weights(name: str, value: Any) -> dict[str, int]:
    if not 0 < len(given := json_object(name, value)) <= MAX_TARGETS:
        raise refusal(name, f"1 to {MAX_TARGETS} names with their weights", value)
    weight = integer(1, 10**6)
    return {
        model_name(f"each name in {name}", target): weight(f"the weight of {brief(target)}", share)
        for target, share in given.items()
    }

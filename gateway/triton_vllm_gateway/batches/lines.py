"""Answers a batch's line by the very handler that would answer it over HTTP."""

import asyncio
import logging
from collections.abc import Iterable
from typing import Any, Final, NamedTuple

from msgspec.json import encode
from starlette.routing import compile_path

from triton_vllm_client.batch.running.runner import is_servers_fault
from triton_vllm_gateway.batches.store import LineResult
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.responses import HeldStream
from triton_vllm_gateway.http.routing import Operation
from triton_vllm_gateway.keys.store import Key
from triton_vllm_protocol.budget import Budget
from triton_vllm_protocol.dialects.errors import HttpRefusal, status_of
from triton_vllm_protocol.errors import (
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    Reason,
    TritonVLLMError,
)
from triton_vllm_protocol.openai_batch import BatchRequest, response_line
from triton_vllm_protocol.values import refusal, suggest

logger: Final = logging.getLogger(__name__)

RETRY_SECONDS: Final = 2
NumberedRequest = tuple[int, BatchRequest]


class ModelChangedError(Exception):
    """The rest of a batch would be answered by other weights than it was made for."""


class BatchContext(NamedTuple):
    """What the lines of one batch share."""

    id: str
    key: Key
    fingerprints: dict[str, str]
    served: set[str | None]  # models that have answered: one that is then unknown will be back


class LineAnswerer:
    def __init__(self, operations: Iterable[Operation], buffers: Budget) -> None:
        """Takes those with a JSON body."""
        self._buffers = buffers
        self._routes = [(compile_path(e.path)[0], e) for e in operations if e.example is not None]

    def read_endpoint(self, name: str, value: Any) -> str:
        if type(value) is str and len(value) <= 1024 and value.isprintable() and self._find(value):
            return value
        hint = suggest(value, (operation.path for _, operation in self._routes))
        raise InvalidArgumentError(refusal(name, "a route that takes JSON", value).message + hint)

    async def answer(self, batch: BatchContext, alike: list[NumberedRequest]) -> list[LineResult]:
        """Identical lines get the first one's answer, and only that counts as usage.

        Waits for as long as the fault is neither the line's nor one that must be mended.
        """
        number, line = alike[0]
        found = self._find(line.url)
        assert found, "its batch was made by a gateway with other routes"
        operation, parameters = found
        while True:
            scope = {"type": "http", "method": "POST", "path": line.url, "query_string": b""}
            request = ApiRequest(scope | {"headers": [], "path_params": parameters}, self._buffers)
            request.id, request.key, request.content = f"{batch.id}-{number}", batch.key, line.body
            request.in_batch = request.background = True
            request.fingerprint, request.fingerprints = "", batch.fingerprints
            try:
                status, body = 200, await _call(operation, request)
                batch.served.add(line.model)
            except TritonVLLMError as error:
                if error.reason == Reason.OTHER_WEIGHTS:
                    raise ModelChangedError(error.message) from None
                is_away = isinstance(error, NotFoundError) and line.model in batch.served
                is_held = isinstance(error, HttpRefusal) and "retry-after" in (error.headers or {})
                is_passing = is_servers_fault(error) and error.reason != Reason.LOAD_FAILED
                if is_away or is_held or is_passing:
                    request.end(failed=True)
                    await asyncio.sleep(RETRY_SECONDS)
                    continue
                status, body = status_of(error), encode(operation.errors.fields(error))
            result, *repeats = (
                LineResult(place, status != 200, response_line(each.custom_id, status, body))
                for place, each in alike
            )
            if meter := request.meter:
                meter.close(failed=result.failed)
                result = LineResult(
                    *result[:3], meter.model, meter.prompt_tokens, meter.completion_tokens
                )
            return [result, *repeats]

    def _find(self, path: str) -> tuple[Operation, dict[str, str]] | None:
        for pattern, operation in self._routes:
            if match := pattern.match(path):
                return operation, match.groupdict()
        return None


async def _call(operation: Operation, request: ApiRequest) -> bytes:
    try:
        response = await operation.handler(request)
    except TritonVLLMError:
        raise
    except Exception:
        logger.exception("request %r failed", request.id)
        raise InternalError("the gateway failed; see its log") from None
    finally:
        await request.make_room(0)
    if isinstance(response, HeldStream):
        raise InvalidArgumentError("a batch cannot stream")
    return bytes(response.body)

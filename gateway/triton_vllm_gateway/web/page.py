"""The page's files, which hold no data and so need no key, and the routes that only it uses."""

import hashlib
from functools import partial
from importlib.resources import files
from typing import Final

from anyio import CapacityLimiter, to_process
from starlette.responses import Response

from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.responses import json_response
from triton_vllm_gateway.http.routing import Operation
from triton_vllm_gateway.web.markdown import blocks_of
from triton_vllm_protocol.values import text

_TYPES: Final = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
# The browser then refuses to load from elsewhere, and to turn any string into markup.
_POLICY: Final = (
    "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "object-src 'none'; require-trusted-types-for 'script'"
)
_FEW_CHARACTERS: Final = 1000
_HEADERS: Final = {
    "content-security-policy": _POLICY,
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def page_operations() -> list[Operation]:
    markdown = partial(_markdown, CapacityLimiter(1))
    operations = [
        Operation("GET", "/page/key", _key, ""),
        Operation("POST", "/page/markdown", markdown, ""),
    ]
    for file in (files(__package__) / "static").iterdir():
        if media_type := _TYPES.get(file.name.rpartition(".")[2]):
            path = "/" if file.name == "index.html" else f"/page/{file.name}"
            send = partial(_send, file.read_bytes(), media_type)
            operations.append(Operation("GET", path, send, "", needs_key=False))
    return operations


async def _send(content: bytes, media_type: str, request: ApiRequest) -> Response:
    return Response(content, headers=_HEADERS, media_type=media_type)


async def _key(request: ApiRequest) -> Response:
    """The browser keeps a key's chats under `id`, which outlasts a new secret."""
    id = hashlib.sha256(request.key.owner.encode()).hexdigest()[:32]
    return json_response({"id": id, "name": request.key.name, "manages": request.key.manages})


async def _markdown(worker: CapacityLimiter, request: ApiRequest) -> Response:
    """A long text of stray marks takes seconds, for which a thread would hold up every stream."""
    given = text("text", (await request.fields()).get("text"))
    if len(given) <= _FEW_CHARACTERS:
        return json_response(blocks_of(given))
    return json_response(await to_process.run_sync(blocks_of, given, limiter=worker))

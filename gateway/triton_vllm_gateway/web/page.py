"""Serves the page's files. They hold no data, so they need no key: the page asks for one."""

from functools import partial
from importlib.resources import files
from typing import Final

from starlette.responses import Response

from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.routing import Operation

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
_HEADERS: Final = {
    "content-security-policy": _POLICY,
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def page_operations() -> list[Operation]:
    operations = []
    for file in (files(__package__) / "static").iterdir():
        if media_type := _TYPES.get(file.name.rpartition(".")[2]):
            path = "/" if file.name == "index.html" else f"/page/{file.name}"
            send = partial(_send, file.read_bytes(), media_type)
            operations.append(Operation("GET", path, send, "", needs_key=False))
    return operations


async def _send(content: bytes, media_type: str, request: ApiRequest) -> Response:
    return Response(content, headers=_HEADERS, media_type=media_type)

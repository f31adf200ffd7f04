"""Reading a request's body, within one limit before and after unpacking."""

import asyncio
import zlib
from collections.abc import AsyncIterator
from typing import Final

from starlette.requests import Request

from triton_vllm_gateway.http.errors import HttpRefusal
from triton_vllm_protocol.values import brief

PAUSE_SECONDS: Final = 60

_WINDOW_BITS: Final = {"gzip": 31, "x-gzip": 31, "deflate": 15}  # how zlib names the formats
_MAX_CODINGS: Final = 2
_MAX_MEMBERS: Final = 64  # gzip files may be joined, and each one costs a copy of the rest


async def read_body(request: Request, limit: int) -> bytes:
    """Starlette's own limit answers in plain text, and waits for a silent caller forever."""
    codings = _codings(request)
    _check_size(int(request.headers.get("content-length", 0)), limit)
    received = bytearray()
    async for part in read_parts(request):
        received += part
        _check_size(len(received), limit)
    body = bytes(received)
    while body and codings:
        body = await asyncio.to_thread(_unpack, body, codings.pop(), limit)
    return body


async def read_parts(request: Request) -> AsyncIterator[bytes]:
    parts = request.stream()
    while True:
        try:
            async with asyncio.timeout(PAUSE_SECONDS):
                part = await anext(parts, None)
        except TimeoutError:
            reason = f"no more of the body came for {PAUSE_SECONDS} seconds"
            raise HttpRefusal(408, reason, {"connection": "close"}) from None
        if part is None:
            return
        yield part


def _codings(request: Request) -> list[str]:
    given = ",".join(request.headers.getlist("content-encoding")).lower()
    codings = [name for name in map(str.strip, given.split(",")) if name not in ("", "identity")]
    if len(codings) > _MAX_CODINGS or not _WINDOW_BITS.keys() >= set(codings):
        reason = f"Content-Encoding {brief(given)} is not supported; use gzip, deflate or none"
        raise HttpRefusal(415, reason, {"accept-encoding": "gzip, deflate"})
    return codings


def _unpack(packed: bytes, coding: str, limit: int) -> bytes:
    body = b""
    for _ in range(_MAX_MEMBERS):
        member = zlib.decompressobj(_WINDOW_BITS[coding])
        try:
            body += member.decompress(packed, limit + 1 - len(body))
        except zlib.error as error:
            raise HttpRefusal(400, f"the body is not valid {coding}: {error}") from None
        _check_size(len(body), limit)
        if not member.eof:
            raise HttpRefusal(400, f"the body is not valid {coding}: it is cut short")
        if not (packed := member.unused_data):
            return body
    raise HttpRefusal(400, f"the body has more than {_MAX_MEMBERS} {coding} members")


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise HttpRefusal(413, f"the body is larger than {limit} bytes (--max-body-bytes)")

"""Reading a request's body, within one limit before and after unpacking."""

import asyncio
import time
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Final

from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.keyed_request import SMALL_BYTES
from triton_vllm_protocol.dialects.errors import HttpRefusal
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.values import brief

PAUSE_SECONDS: Final = 60
SLOWEST_RATE: Final = 16 << 10  # bytes a second, once the first `PAUSE_SECONDS` are over

_WINDOW_BITS: Final = {"gzip": 31, "x-gzip": 31, "deflate": 15}  # how zlib names the formats
_MAX_FORM_FIELDS: Final = 64
_MAX_CODINGS: Final = 2
_MAX_MEMBERS: Final = 64  # gzip files may be joined, and each one costs a copy of the rest


async def read_body(request: ApiRequest, limit: int) -> bytes:
    """Starlette's own limit answers in plain text, and waits for a silent caller forever."""
    codings = _codings(request)
    _check_size(announced := int(request.headers.get("content-length", 0)), limit)
    # Until its true size is known, a body counts as the largest that there may be.
    most = limit if codings or not announced else announced
    received = bytearray()
    async for part in read_parts(request, on_growing=partial(request.make_room, most)):
        received += part
        _check_size(len(received), limit)
    body = bytes(received)
    while body and codings:
        coding = codings.pop()
        if len(unpacked := _unpack(body, coding, min(SMALL_BYTES, limit))) > SMALL_BYTES:
            await request.make_room(limit)
            unpacked = await asyncio.to_thread(_unpack, body, coding, limit)
        _check_size(len(body := unpacked), limit)
    await request.make_room(len(body))
    return body


async def read_parts(
    request: Request, on_growing: Callable[[], Awaitable[None]] | None = None
) -> AsyncIterator[bytes]:
    """`on_growing` is awaited once the body is no longer small. Only the caller's time counts."""
    parts, size, patience = request.stream(), 0, float(PAUSE_SECONDS)
    while True:
        began = time.monotonic()
        try:
            async with asyncio.timeout(patience):
                part = await anext(parts, None)
        except TimeoutError:
            reason = f"the body has fallen {PAUSE_SECONDS} s behind {SLOWEST_RATE} bytes a second"
            raise HttpRefusal(408, reason, {"connection": "close"}) from None
        if part is None:
            return
        patience += len(part) / SLOWEST_RATE - (time.monotonic() - began)
        patience = min(patience, PAUSE_SECONDS)
        if on_growing and size <= SMALL_BYTES < (size := size + len(part)):
            await on_growing()
        yield part


def _codings(request: Request) -> list[str]:
    given = ",".join(request.headers.getlist("content-encoding")).lower()
    codings = [name for name in map(str.strip, given.split(",")) if name not in ("", "identity")]
    if len(codings) > _MAX_CODINGS or not _WINDOW_BITS.keys() >= set(codings):
        reason = f"Content-Encoding {brief(given)} is not supported; use gzip, deflate or none"
        raise HttpRefusal(415, reason, {"accept-encoding": "gzip, deflate"})
    return codings


def _unpack(packed: bytes, coding: str, limit: int) -> bytes:
    """Stops one byte past the limit."""
    body = b""
    for _ in range(_MAX_MEMBERS):
        member = zlib.decompressobj(_WINDOW_BITS[coding])
        try:
            body += member.decompress(packed, limit + 1 - len(body))
        except zlib.error as error:
            raise HttpRefusal(400, f"the body is not valid {coding}: {error}") from None
        if len(body) > limit:
            return body
        if not member.eof:
            raise HttpRefusal(400, f"the body is not valid {coding}: it is cut short")
        if not (packed := member.unused_data):
            return body
    raise HttpRefusal(400, f"the body has more than {_MAX_MEMBERS} {coding} members")


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise HttpRefusal(413, f"the body is larger than {limit} bytes (--max-body-bytes)")


@asynccontextmanager
async def read_form(
    request: Request, parts: AsyncGenerator[bytes, None], in_memory: int, most_files: int = 1
) -> AsyncIterator[tuple[FormData, UploadFile]]:
    """A form and its `file`, which goes to a temporary file if it is larger than `in_memory`."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise InvalidArgumentError("the body must be multipart/form-data, with a file")
    parser = MultiPartParser(
        request.headers,
        parts,
        max_files=most_files,
        max_fields=_MAX_FORM_FIELDS,
        max_part_size=SMALL_BYTES * 4,
    )
    parser.spool_max_size = in_memory
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise InvalidArgumentError(f"the form cannot be read: {error}") from None
    try:
        if not isinstance(file := form.get("file"), UploadFile):
            raise InvalidArgumentError("the form needs file, as a whole part with a file name")
        yield form, file
    finally:
        await form.close()

"""A batch's input file: its lines, and what is wrong with them."""

import asyncio
import codecs
import hashlib
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any, Final

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.openai_batch import parse_request
from triton_vllm_protocol.values import brief

MAX_LINES: Final = 50_000
MAX_ERRORS: Final = 100
_LINES_A_TURN: Final = 64  # of the event loop, which also serves people who wait


async def numbered_lines(
    chunks: AsyncIterable[bytes], longest: int
) -> AsyncIterator[tuple[int, bytes]]:
    """Blank lines are numbered, but left out. Of a line beyond `longest`, only a part is kept."""
    number, begun = 0, bytearray()
    async for chunk in _with_last_line_end(chunks):
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            number += 1
            line = (bytes(begun) + end).removeprefix(codecs.BOM_UTF8)
            begun.clear()
            if line.strip() or len(line) > longest:
                yield number, line
            if number % _LINES_A_TURN == 0:
                await asyncio.sleep(0)
        begun += rest[: longest + len(codecs.BOM_UTF8) + 1 - len(begun)]


async def _with_last_line_end(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    async for chunk in chunks:
        yield chunk
    yield b"\n"


async def validate(
    chunks: AsyncIterable[bytes], endpoint: str, longest: int
) -> tuple[int, list[dict[str, Any]]]:
    """The number of requests, and the first errors."""
    seen: dict[bytes, int] = {}  # lines, by a digest of their custom_id, which may be long
    errors: list[dict[str, Any]] = []

    def fault(number: int, line: bytes) -> tuple[str, str] | None:
        if len(line) > longest:
            return "line_too_long", f"it is longer than {longest} bytes (--max-body-bytes)"
        try:
            request = parse_request(line)
        except InvalidArgumentError as error:
            return "invalid_request", error.message
        digest = hashlib.blake2b(request.custom_id.encode(), digest_size=12).digest()
        if (first := seen.setdefault(digest, number)) != number:
            return "duplicate_custom_id", f"custom_id {brief(request.custom_id)} is on line {first}"
        if request.url != endpoint:
            return "url_mismatch", f"url is {brief(request.url)}, but the batch is for {endpoint}"
        return None

    async for number, line in numbered_lines(chunks, longest):
        if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return 0, [
                batch_error("invalid_request", "the file is UTF-16; save it as UTF-8", number)
            ]
        if len(seen) == MAX_LINES:
            too_many = f"a batch may have {MAX_LINES} requests"
            return 0, [*errors, batch_error("too_many_tasks", too_many, number)]
        if found := fault(number, line):
            errors.append(batch_error(*found, number))
            if len(errors) == MAX_ERRORS:
                break
    if not (seen or errors):
        errors.append(batch_error("empty_file", "the file has no requests"))
    return len(seen), errors


def batch_error(code: str, message: str, line: int | None = None) -> dict[str, Any]:
    place = f"line {line}: " if line else ""
    return {"code": code, "message": place + message, "line": line, "param": None}

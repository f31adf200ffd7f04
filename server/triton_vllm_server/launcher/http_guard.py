"""Stands before Triton's HTTP port on loopback, which any web page in a browser could call.

Triton checks neither `Host` nor `Origin`. So it listens on a socket in the private folder, and this
passes bytes both ways unchanged, but for a request that names another site.
"""

import asyncio
import contextlib
import json
import socket
import threading
from collections.abc import Collection
from pathlib import Path
from typing import Final

import httptools
import uvloop

from triton_vllm_protocol.http_heads import (
    HEAD_SECONDS,
    MAX_HEAD_BYTES,
    is_foreign,
    without_h2c_offer,
)
from triton_vllm_protocol.values import brief

_PIECE: Final = 1 << 16


class _Heads:
    """Told by httptools of each request's headers."""

    def __init__(self, allowed: Collection[str]) -> None:
        self.refusal = ""
        self.is_open = True  # until a request's headers have ended
        self.is_in_body = False
        self._allowed = allowed

    def on_message_begin(self) -> None:
        self.is_open = True

    def on_header(self, name: bytes, value: bytes) -> None:
        site = value.decode("latin-1")
        if name.lower() in (b"host", b"origin") and is_foreign(site, self._allowed):
            self.refusal = f"{name.decode()} {brief(site)} is refused; add it with --allowed-host"

    def on_headers_complete(self) -> None:
        self.is_open, self.is_in_body = False, True

    def on_message_complete(self) -> None:
        self.is_in_body = False


def guard_http(listener: socket.socket, triton: Path, allowed: Collection[str]) -> None:
    """In a thread, for as long as the process lives."""

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            answers, requests = await asyncio.open_unix_connection(triton)
            with contextlib.closing(requests):
                answering = asyncio.create_task(_pass_answers(answers, writer))
                try:
                    if refusal := await _pass_requests(reader, requests, _Heads(allowed)):
                        answering.cancel()
                        await _refuse(refusal, reader, writer)
                finally:
                    answering.cancel()

    async def listen() -> None:
        await (
            await asyncio.start_server(serve, sock=listener, backlog=socket.SOMAXCONN)
        ).serve_forever()

    threading.Thread(target=lambda: uvloop.run(listen()), name="http guard", daemon=True).start()


async def _pass_requests(
    reader: asyncio.StreamReader, triton: asyncio.StreamWriter, heads: _Heads
) -> str:
    """Returns why the connection is refused, if it is. Triton acts on no head that is not whole."""
    parser, head_bytes, loop = httptools.HttpRequestParser(heads), 0, asyncio.get_running_loop()
    async with asyncio.timeout(HEAD_SECONDS) as deadline:
        while data := await reader.read(_PIECE):
            try:
                parser.feed_data(data := data if heads.is_in_body else without_h2c_offer(data))
            except (httptools.HttpParserError, httptools.HttpParserUpgrade):
                return "the request is not plain HTTP"
            head_bytes = head_bytes + len(data) if heads.is_open else 0
            if heads.refusal or head_bytes > MAX_HEAD_BYTES:
                return heads.refusal or f"the headers exceed {MAX_HEAD_BYTES} bytes"
            if not heads.is_open:
                deadline.reschedule(None)
            elif deadline.when() is None:
                deadline.reschedule(loop.time() + HEAD_SECONDS)
            triton.write(data)
            await triton.drain()
    return ""


async def _pass_answers(triton: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        while data := await triton.read(_PIECE):
            writer.write(data)
            await writer.drain()
    writer.close()


async def _refuse(why: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    body = json.dumps({"error": why}).encode()
    head = b"HTTP/1.1 403 Forbidden\r\nContent-Type: application/json\r\nConnection: close\r\n"
    writer.write(head + b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
    async with asyncio.timeout(1):  # closing on an unread body would take the answer back
        while await reader.read(_PIECE):
            pass

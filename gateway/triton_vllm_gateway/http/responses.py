"""Starlette's responses, for JSON and for generated text."""

import asyncio
import math
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Final, TypeVar

import msgspec
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from triton_vllm_protocol.dialects.codec import JSON

CONNECTION: Final = "triton_vllm.connection"
"""An ASGI extension with uvicorn's `transport` and `flow`."""
KEEP_ALIVE_SECONDS: Final = 10  # proxies commonly cut a reply that is silent for 60

_T = TypeVar("_T")


def json_response(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type=JSON)


class HeldStream(StreamingResponse):
    """Holds its head back until the first piece, so that a quick refusal keeps its own status.

    Each long silence, before that piece or after it, is broken with `filler`.
    """

    def __init__(
        self, pieces: AsyncGenerator[bytes, None], media_type: str, filler: bytes = b""
    ) -> None:
        unbuffered = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        super().__init__(pieces, headers=unbuffered, media_type=media_type)
        self.started = self.has_content = False
        self.pieces, self._filler = pieces, filler
        self._now = asyncio.get_running_loop().time
        self._silent_since = self._now()

    def write_now(self, encode: Callable[[_T], bytes], event: _T) -> bool:
        """Straight to the socket, while `pieces` waits, unless the reader is behind."""
        is_open = self.started and self._flow and not self._socket.is_closing()
        if not is_open or self._flow.write_paused:
            return False
        if piece := encode(event):
            self._socket.write(b"%x\r\n%b\r\n" % (len(piece), piece))
            self._silent_since = self._now()
        return True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = scope.get("extensions", {}).get(CONNECTION, {})
        self._socket, self._flow = connection.get("transport"), connection.get("flow")
        keeping_alive = asyncio.create_task(self._keep_alive(send))  # cheaper than a timer a piece
        try:
            async with aclosing(self.pieces):
                async for piece in self.pieces:
                    self.has_content = True
                    await self._write(piece, send)
        finally:
            keeping_alive.cancel()
        await self._write(b"", send, more=False)

    async def break_off(self, last_piece: bytes | None, send: Send) -> None:
        """Without a last piece, uvicorn closes the connection short of HTTP's last chunk."""
        if last_piece is not None:
            await self._write(last_piece, send, more=False)

    async def _keep_alive(self, send: Send) -> None:
        while True:
            silence = max(0, self._now() - self._silent_since)
            if silence < KEEP_ALIVE_SECONDS:
                await asyncio.sleep(KEEP_ALIVE_SECONDS - silence)
            else:
                await self._write(self._filler, send)

    async def _write(self, piece: bytes, send: Send, more: bool = True) -> None:
        self._silent_since = math.inf  # waiting for a slow reader is no silence
        if not self.started:
            self.started = True
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": piece, "more_body": more})
        self._silent_since = self._now()

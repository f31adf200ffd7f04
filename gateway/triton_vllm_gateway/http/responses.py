"""Starlette's responses, for JSON and for generated text."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Final

import msgspec
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

JSON: Final = "application/json"


def json_response(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type=JSON)


class HeldStream(StreamingResponse):
    """Holds its head back until the first piece, so that a refusal keeps its own status."""

    def __init__(self, pieces: AsyncGenerator[bytes, None], media_type: str) -> None:
        unbuffered = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        super().__init__(pieces, headers=unbuffered, media_type=media_type)
        self.started = False
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._pieces):
            async for piece in self._pieces:
                await self._write(piece, send)
        await self._write(b"", send, more=False)

    async def break_off(self, last_piece: bytes | None, send: Send) -> None:
        """Without a last piece, uvicorn closes the connection short of HTTP's last chunk."""
        if last_piece is not None:
            await self._write(last_piece, send, more=False)

    async def _write(self, piece: bytes, send: Send, more: bool = True) -> None:
        if not self.started:
            self.started = True
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": piece, "more_body": more})

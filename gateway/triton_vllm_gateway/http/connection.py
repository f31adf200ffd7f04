"""uvicorn's fast HTTP parser, with limits on a request's headers, and deaf to offers of HTTP/2."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from triton_vllm_gateway.http.responses import CONNECTION
from triton_vllm_protocol.http_heads import HEAD_SECONDS, MAX_HEAD_BYTES, without_h2c_offer


class Connection(HttpToolsProtocol):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._head_bytes: int | None = 0  # None within a body

        self._deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_deadline()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_deadline()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            # The parser gathers headers without end, and before any API key is looked at.
            data, room = without_h2c_offer(data), MAX_HEAD_BYTES - self._head_bytes
            head, data = data[:room], data[room:]
            self._head_bytes += len(head)
            super().data_received(head)
            if self._head_bytes == MAX_HEAD_BYTES:
                return self.send_400_response(f"The headers exceed {MAX_HEAD_BYTES} bytes.")
        if data and not self.transport.is_closing():
            super().data_received(data)
        # Any byte ends uvicorn's own wait for the next request, even one of a refused body.
        is_idle = self.cycle is None or self.cycle.response_complete
        return self._start_deadline() if is_idle else None

    def _start_deadline(self) -> None:
        if self._deadline is None:
            self._deadline = self.loop.call_later(HEAD_SECONDS, self.transport.abort)

    def _stop_deadline(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._stop_deadline()
        self.scope["extensions"] = {CONNECTION: {"transport": self.transport, "flow": self.flow}}
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()

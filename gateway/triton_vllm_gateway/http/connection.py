"""uvicorn's fast HTTP parser, with two gaps closed."""

import re
from typing import Any, Final

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES: Final = 1 << 20

_H2C_OFFER: Final = re.compile(rb"\r\nupgrade:[ \t]*h2c[ \t]*(?=\r\n)", re.IGNORECASE)


class Connection(HttpToolsProtocol):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._head_bytes: int | None = 0  # None within a body

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            # The parser gathers headers without end, and before any API key is looked at.
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                return self.send_400_response(f"The headers exceed {MAX_HEAD_BYTES} bytes.")
            data = _without_h2c_offer(data)
        return super().data_received(data)

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()


def _without_h2c_offer(data: bytes) -> bytes:
    """Java's HTTP client offers HTTP/2 by default, and the parser then drops the body."""
    head_end = data.find(b"\r\n\r\n")
    offer = _H2C_OFFER.search(data, 0, len(data) if head_end < 0 else head_end + 2)
    return data[: offer.start()] + data[offer.end() :] if offer else data

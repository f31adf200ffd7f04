"""Messages between a stub and its engine's process.

They are pickled: both ends are this same code, and meet in a folder that only their user can open.
"""

import asyncio
import pickle
import struct
from collections.abc import Callable
from typing import IO, Any, Final, NamedTuple

from triton_vllm_protocol.wire.jobs import JobUsage
from triton_vllm_server.engine.stats import Stats

_LENGTH: Final = struct.Struct("<Q")


class Order(NamedTuple):
    """A call of one of the engine's methods. Without a method, it cancels that key's call."""

    key: int
    method: str = ""
    args: tuple[Any, ...] = ()


class Report(NamedTuple):
    """All that has happened in one turn of the engine's event loop."""

    events: list[tuple[int, bytes]]  # of a session or a plain job, by the key of one of its calls
    outcomes: list[tuple[int, Any, JobUsage | None]]  # by key, a result or an exception
    stats: Stats | None


class LogLine(NamedTuple):
    level: int
    text: str


def framed(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


def read_framed(reader: IO[bytes]) -> Any:
    """For an end without an event loop. Raises `EOFError` once the other has closed."""
    size = int.from_bytes(reader.read(_LENGTH.size), "little")
    if len(data := reader.read(size)) < size:
        raise EOFError
    return pickle.loads(data)


class MessagePipe(asyncio.Protocol):
    def __init__(self, on_message: Callable[[Any], None], on_close: Callable[[], None]) -> None:
        self._on_message = on_message
        self._on_close = on_close
        self._buffer = bytearray()

    def send(self, message: object) -> None:
        if not self._transport.is_closing():
            self._transport.write(framed(message))

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        self._on_close()

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            message = pickle.loads(buffer[_LENGTH.size : end])
            del buffer[:end]
            self._on_message(message)

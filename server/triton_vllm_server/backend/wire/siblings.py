"""Passes aborts among a model's instances: Triton hands an abort to whichever is free."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable

import msgspec

_IDS_PER_MESSAGE = 2048
_MAX_MESSAGE_BYTES = 1 << 16
_decode = msgspec.msgpack.Decoder(tuple[str, list[int]]).decode


class Siblings:
    """Datagrams between abstract Unix sockets, one per instance. An abort needs its secret."""

    def __init__(self, model: str, instances: int) -> None:
        self._socket: socket.socket | None = None
        if instances == 1:
            return
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        # Twice as many, since a reload runs the new instances beside the old for a moment.
        self._others = [
            f"\0triton-vllm/{os.getppid()}/{slot}/{model}".encode()[:100]
            for slot in range(2 * instances)
        ]
        for address in self._others:
            with contextlib.suppress(OSError):
                self._socket.bind(address)
                self._others.remove(address)
                break

    def listen(self, abort: Callable[[str, list[int]], None]) -> None:
        def receive(source: socket.socket) -> None:
            with contextlib.suppress(OSError, msgspec.DecodeError):
                abort(*_decode(source.recv(_MAX_MESSAGE_BYTES)))

        if self._socket:
            asyncio.get_running_loop().add_reader(self._socket, receive, self._socket)

    def tell(self, secret: str, ids: list[int]) -> None:
        if self._socket is None:
            return
        for start in range(0, len(ids) or 1, _IDS_PER_MESSAGE):
            message = msgspec.msgpack.encode((secret, ids[start : start + _IDS_PER_MESSAGE]))
            for address in self._others:
                # A lost abort costs only the rest of that answer.
                with contextlib.suppress(OSError):
                    self._socket.sendto(message, address)

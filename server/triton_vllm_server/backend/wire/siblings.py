"""Makes a model's instances act as one: Triton hands an abort or a probe to whichever is free."""

import asyncio
import contextlib
import socket
import zlib
from collections.abc import Callable

import msgspec

from triton_vllm_protocol.control import ModelStatus
from triton_vllm_server.config.server_folder import Records, ServerFolder

_IDS_PER_MESSAGE = 2048
_MAX_MESSAGE_BYTES = 1 << 16
_decode = msgspec.msgpack.Decoder(tuple[str, list[int]]).decode


class Siblings:
    """Datagrams between abstract Unix sockets, one per instance. An abort needs its secret."""

    def __init__(self, folder: ServerFolder, model: str, instances: int) -> None:
        self._statuses = Records(folder, f"status-{zlib.crc32(model.encode())}", ModelStatus)
        self._socket: socket.socket | None = None
        if instances == 1:
            return
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        # Twice as many, since a reload runs the new instances beside the old for a moment.
        self._others = [
            f"\0triton-vllm/{folder.triton}/{slot}/{model}".encode()[:100]
            for slot in range(2 * instances)
        ]
        for address in self._others:
            with contextlib.suppress(OSError):
                self._socket.bind(address)
                self._others.remove(address)
                break

    def publish(self, status: ModelStatus) -> None:
        if self._socket:
            self._statuses.publish(status)

    def with_their_requests(self, own: ModelStatus) -> ModelStatus:
        """A drain ends when a status shows no open request, so it must count all instances'."""
        if self._socket is None:
            return own
        others = self._statuses.others().values()
        # One that has yet to notice the drain may take a request at any moment.
        unaware = sum(own.state == "draining" and each.state != "draining" for each in others)
        return msgspec.structs.replace(
            own,
            open_requests=own.open_requests + sum(each.open_requests for each in others),
            open_responses=own.open_responses + sum(e.open_responses for e in others) + unaware,
        )

    def close(self) -> None:
        if self._socket:
            self._statuses.publish(None)
            asyncio.get_running_loop().remove_reader(self._socket)
            self._socket.close()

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

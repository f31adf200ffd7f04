"""A pipeline's way to the models beside it: a socket in the server's folder for each instance.

Triton's own BLS cannot abort a call, and that of Triton 2.51 crashes when threads share it.
"""

import asyncio
import random
import secrets
import socket
import zlib
from collections.abc import Iterator

from triton_vllm_protocol.errors import UnavailableError, parse_error
from triton_vllm_protocol.wire.intake import Inference, Intake
from triton_vllm_protocol.wire.ports import Tensors
from triton_vllm_server.backend.wire.outbox import Response
from triton_vllm_server.config.server_folder import ServerFolder, socket_address
from triton_vllm_server.engine.process.channel import MessagePipe, framed, read_framed


def _prefix(model: str) -> str:
    return f"step-{zlib.crc32(model.encode()):08x}"


class StepListener:
    """One request a connection. Closing the connection aborts it."""

    def __init__(self, server: ServerFolder, model: str, version: str, intake: Intake) -> None:
        self._server, self._intake = server, intake
        self._address = server.path / f"{_prefix(model)}.{version}.{secrets.token_hex(3)}"
        self._listener: asyncio.Server | None = None

    async def keep_listening(self) -> None:
        """A cleaner of old temporary files may have been by."""
        if not self._address.exists():
            self.close()
            self._server.make()
            with socket_address(self._address) as address:
                self._listener = await asyncio.get_running_loop().create_unix_server(
                    lambda: _StepSender(self._intake).pipe, address, backlog=socket.SOMAXCONN
                )

    def close(self) -> None:
        if self._listener:
            self._listener.close()
        self._address.unlink(missing_ok=True)


class _StepSender:
    def __init__(self, intake: Intake) -> None:
        self.pipe = MessagePipe(lambda sent: intake.accept(lambda: sent, self), self._close)
        self._loop = asyncio.get_running_loop()
        self._is_closed = False

    def send(self, response: Response | None, *, final: bool) -> None:
        self._loop.call_soon_threadsafe(self.pipe.send, (response, final))

    def is_cancelled(self) -> bool:
        return self._is_closed

    def _close(self) -> None:
        self._is_closed = True


def connect_step(server: ServerFolder, model: str) -> socket.socket:
    """To an instance of the model's highest version. One that was killed leaves its name behind."""
    files = server.path.glob(f"{_prefix(model)}.*")
    for file in sorted(files, key=lambda each: (-int(each.suffixes[0][1:]), random.random())):
        connection = socket.socket(socket.AF_UNIX)
        try:
            with socket_address(file) as address:
                connection.connect(address)
            return connection
        except OSError:
            connection.close()
    raise UnavailableError(f"no model {model!r} is loaded on the triton-vllm backend")


def call_step(connection: socket.socket, request: Inference) -> Iterator[Tensors]:
    try:
        connection.sendall(framed(request))
        with connection.makefile("rb") as reader:
            final = False
            while not final:
                response, final = read_framed(reader)
                if isinstance(response, str):
                    raise parse_error(response)
                if response:
                    yield response
    except (OSError, EOFError):
        raise UnavailableError("a step of the pipeline broke off") from None

import asyncio
import contextlib
import math
import re
from concurrent.futures import ThreadPoolExecutor

from tests.support.waiting import wait_until


async def read_all(stream):
    return [chunk async for chunk in stream]


def joined(chunks):
    return "".join(chunk.text for chunk in chunks)


def logged_requests(server, ids):
    """The caller and class of each in the request log. A plain request's id has a prefix."""

    def find():
        fields = r"id='(?P<id>.*?)' caller='(?P<caller>.*?)' class='(?P<class>\w+)'"
        lines = list(re.finditer(fields, server.log))
        found = [next((line for line in lines if line["id"].endswith(id)), None) for id in ids]
        return all(found) and found

    return wait_until(find, f"{ids} in the log")


async def until_idle(server, model=None):
    await asyncio.to_thread(server.assert_idle, model)


async def until_serving(client, count):
    """Wait until the client itself has seen this many healthy replicas."""
    async with asyncio.timeout(300):
        while sum(bool(s and s.healthy) for s in (await client.replicas()).values()) != count:
            await asyncio.sleep(0.05)


@contextlib.contextmanager
def started_together(*servers):
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor() as threads:
            list(threads.map(stack.enter_context, servers))
        yield servers


class Cable:
    """A TCP relay to a real server, to count connections, cut them or let them go dead.

    The first connection goes dead by itself once it has carried `dead_after` bytes one way.
    """

    def __init__(self, server, host="127.0.0.1", port=0, dead_after=math.inf):
        self._dead_after = dead_after
        self.connections = 0
        self._target = server.grpc_port
        self._listen_on = (host, port)
        self._writers = set()
        self._dead = set()
        self._relays = []

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._connect, *self._listen_on)
        host, self.port = self._listener.sockets[0].getsockname()
        self.address = f"{host}:{self.port}"
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        self.cut()
        await asyncio.gather(*self._relays)

    @property
    def open_connections(self):
        return sum(not relay.done() for relay in self._relays)

    def cut(self):
        for writer in self._writers:
            writer.transport.abort()

    def move_to(self, server):
        self._target = server.grpc_port
        self.cut()

    def go_dead(self):
        """The open connections drop every byte from now on, and tell neither side."""
        self._dead |= self._writers

    async def _connect(self, from_client, to_client):
        self.connections += 1
        self._relays.append(asyncio.current_task())
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._target)
        self._writers |= {to_client, to_server}
        if not self._listener.is_serving():
            self.cut()
        await asyncio.gather(
            self._pass_on(from_client, to_server),
            self._pass_on(from_server, to_client),
        )

    async def _pass_on(self, reader, writer):
        allowance = self._dead_after if self.connections == 1 else math.inf
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 10 if allowance < math.inf else 1 << 16):
                if writer not in self._dead and allowance > 0:
                    allowance -= len(data)
                    writer.write(data)
                    await writer.drain()
        self._writers.discard(writer)
        writer.close()

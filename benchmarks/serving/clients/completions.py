"""OpenAI's completions and chat routes, for every server alike.

The client shares the cores with the server, so it is a bare protocol over httptools: an ordinary
HTTP library would cost about as much as the server that it measures.
"""

import asyncio

import httptools
import msgspec

from benchmarks.serving.load import SAMPLING, LoadGenerator


class _Message(msgspec.Struct, gc=False):
    content: str | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str = ""
    delta: _Message | None = None
    message: _Message | None = None


class _Reply(msgspec.Struct, gc=False):
    choices: list[_Choice]


_decode = msgspec.json.Decoder(_Reply).decode


class _Connection(asyncio.Protocol):
    def __init__(self):
        self.parser = httptools.HttpResponseParser(self)
        self.ended = None

    def connection_made(self, transport):
        self.transport = transport

    async def post(self, request, streamed, on_text):
        if self.transport.is_closing():
            raise ConnectionError("the server closed an idle connection")
        self.streamed, self.on_text, self.unread = streamed, on_text, b""
        self.ended = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        await self.ended

    def data_received(self, data):
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError as error:
            self._fail(error.__context__ or error)

    def connection_lost(self, error):
        self._fail(ConnectionError("the server closed the connection"))

    def on_body(self, data):
        self.unread += data
        if self.streamed and self.parser.get_status_code() == 200:
            *events, self.unread = self.unread.split(b"\n\n")
            for event in events:
                if event.startswith(b"data: {"):
                    self._deliver(event[6:])

    def on_message_complete(self):
        if (status := self.parser.get_status_code()) != 200:
            raise RuntimeError(f"HTTP {status}: {self.unread!r}")
        if not self.streamed:
            self._deliver(self.unread)
        self.ended.set_result(None)

    def _deliver(self, reply):
        try:
            choices = _decode(reply).choices
        except msgspec.DecodeError:
            raise RuntimeError(f"not a completion: {reply!r}") from None
        for choice in choices:
            said = choice.delta or choice.message
            if text := said.content if said else choice.text:
                self.on_text(text)

    def _fail(self, error):
        if self.ended and not self.ended.done():
            self.ended.set_exception(error)


class Generator(LoadGenerator):
    def __init__(self, port, model, sampling=None, key="unused"):
        self.port, self.model, self.key = port, model, key
        self.sampling = SAMPLING | (sampling or {})

    async def prepare(self, cell):
        self.head = (
            f"POST /v1/{'chat/' * cell.chat}completions HTTP/1.1\r\nHost: 127.0.0.1:{self.port}\r\n"
            f"X-Api-Key: {self.key}\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
        ).encode()
        connect = asyncio.get_running_loop().create_connection
        self.idle = [
            (await connect(_Connection, "127.0.0.1", self.port))[1] for _ in range(cell.streams)
        ]

    async def ask(self, prompt, adapter, on_text):
        fields = {"model": adapter or self.model, "stream": self.cell.streamed}
        messages = [{"role": "user", "content": prompt}]
        fields |= {"messages": messages} if self.cell.chat else {"prompt": prompt}
        body = msgspec.json.encode({**fields, **self.sampling, "max_tokens": self.cell.max_tokens})
        connection = self.idle.pop()
        await connection.post(self.head % len(body) + body, self.cell.streamed, on_text)
        self.idle.append(connection)

    async def finish(self):
        for connection in self.idle:
            connection.transport.close()

"""OpenAI's and Anthropic's routes, for every server alike.

The client shares the cores with the server. So while the clock runs it only collects bytes, by a
bare protocol over httptools, and it reads them afterwards.
"""

import asyncio
import json

import httptools
import msgspec

from benchmarks.serving.load import AT_RANDOM, SAMPLING, LoadGenerator

_TOOL = {"name": "weather", "parameters": {"type": "object", "properties": {}}}
_TOOLS = {"tools": [{"type": "function", "function": _TOOL}]}
ROUTES = {
    "completions": ("/v1/completions", {}),
    "chat": ("/v1/chat/completions", {}),
    # The reasoning parser has the whole answer, or else it hands all of it to the tool parser.
    "reasoning": ("/v1/chat/completions", _TOOLS),
    "tools": (
        "/v1/chat/completions",
        _TOOLS | {"chat_template_kwargs": {"enable_thinking": False}},
    ),
    # As `vllm serve` does here: it stores nothing, and puts a BOS before the template's.
    "responses": ("/v1/responses", {"store": False, "add_special_tokens": True}),
    "messages": ("/v1/messages", {}),
}


def _text_of(event):
    match event:
        case {"error": error} if error:
            raise RuntimeError(error)
        case {"choices": [{"text": text}]} | {"delta": str(text) | {"text": text}}:
            return text
        case {"choices": [{"delta": said} | {"message": said}]}:
            return (said.get("reasoning") or "") + (said.get("content") or "")
    return ""


class _Connection(asyncio.Protocol):
    def __init__(self):
        self.parser = httptools.HttpResponseParser(self)
        self.ended = None

    def connection_made(self, transport):
        self.transport = transport

    async def post(self, request, on_bytes):
        if self.transport.is_closing():
            raise ConnectionError("the server closed an idle connection")
        self.on_bytes, self.ended = on_bytes, asyncio.get_running_loop().create_future()
        self.transport.write(request)
        if (status := await self.ended) != 200:
            raise RuntimeError(f"HTTP {status}")

    def data_received(self, data):
        self.parser.feed_data(data)

    def connection_lost(self, error):
        if self.ended and not self.ended.done():
            self.ended.set_exception(ConnectionError("the server closed the connection"))

    def on_body(self, data):
        self.on_bytes(data)

    def on_message_complete(self):
        self.ended.set_result(self.parser.get_status_code())


class Generator(LoadGenerator):
    def __init__(self, port, model, sampling=None, key="unused"):
        self.port, self.model, self.key = port, model, key
        self.sampling = SAMPLING | (sampling or {})

    async def prepare(self, cell):
        path, self.fields = ROUTES[cell.route]
        self.head = (
            f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1:{self.port}\r\n"
            f"X-Api-Key: {self.key}\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
        ).encode()
        connect = asyncio.get_running_loop().create_connection
        self.idle = [
            (await connect(_Connection, "127.0.0.1", self.port))[1] for _ in range(cell.streams)
        ]

    async def ask(self, prompt, adapter, on_text):
        cell = self.cell
        fields = {"model": adapter or self.model, "stream": cell.streamed, **self.sampling}
        fields |= AT_RANDOM if cell.sampled else {}
        if cell.route == "responses":
            fields |= {"input": prompt, "max_output_tokens": cell.max_tokens}
        elif cell.route == "completions":
            fields |= {"prompt": prompt, "max_tokens": cell.max_tokens}
        else:
            fields |= {"messages": [{"role": "user", "content": prompt}]}
            fields["max_tokens"] = cell.max_tokens
        body, connection = msgspec.json.encode(fields | self.fields), self.idle.pop()
        await connection.post(self.head % len(body) + body, on_text)
        self.idle.append(connection)

    async def finish(self):
        for connection in self.idle:
            connection.transport.close()

    def _text_and_times(self, answer):
        parts, (began, *arrivals) = answer
        if not self.cell.streamed:
            return _text_of(json.loads(b"".join(parts))), [began, arrivals[-1]]
        texts, times, unread = [], [began], b""
        for part, arrival in zip(parts, arrivals, strict=True):
            *lines, unread = (unread + part).split(b"\n")
            for line in lines:
                if line.startswith(b"data: {") and (text := _text_of(json.loads(line[6:]))):
                    texts.append(text)
                    times.append(arrival)
        return "".join(texts), times

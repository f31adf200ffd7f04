"""The gateway's app in this process, over a stand-in for the SDK."""

import asyncio
import json
import secrets
from contextlib import asynccontextmanager

import httpx

from triton_vllm_client import Choice, Chunk, Completion, Embedding, ModelStatus, Tokenized, Usage
from triton_vllm_gateway.app import GatewayApp
from triton_vllm_gateway.cli import build_parser, read_settings
from triton_vllm_gateway.store.database import Database

STREAMING = {
    "/v1/completions": {"stream": True},
    "/v1/chat/completions": {"stream": True},
    "/v1/responses": {"stream": True},
    "/v1/messages": {"stream": True},
    "/generate": {"prompt": "a", "stream": True},
    "/worker_generate_stream": {"prompt": "a", "echo": False},
}


def model(name, **fields):
    usual = {"state": "serving", "task": "generate", "source": "", "context_length": 64}
    return ModelStatus(name=name, **usual | fields)


class FakeClient:
    """`statuses` holds a status or an error by name. `script` is what every answer does: a text
    is sent, an error raised, a coroutine function awaited, and a number is the HTTP status."""

    def __init__(self, *models):
        self.statuses = {each.name: each for each in models or [model("vllm_model")]}
        self.script = ["one", " two"]
        self.calls = []
        self.asked = []
        self.open_calls = 0

    async def models(self):
        return sorted(self.statuses)

    async def status(self, name):
        self.asked.append(name)
        if isinstance(status := self.statuses[name], Exception):
            raise status
        return status

    async def replicas(self, name):
        return {"replica:1": await self.status(name)}

    async def tokenize(self, prompt, **options):
        self.calls.append({"prompt": prompt, **options})
        text = prompt if isinstance(prompt, str) else "".join(m["content"] + "\n" for m in prompt)
        return Tokenized(list(text.encode()), text)

    async def embed(self, text, **options):
        self.calls.append({"prompt": text, **options})
        return Embedding([1.0], 1)

    async def generate(self, prompt, **options):
        async with self.stream(prompt, **options) as stream:
            async for _ in stream:
                pass
        return stream.completion()

    def stream(self, prompt, **options):
        self.calls.append({"prompt": prompt, **options})
        return FakeStream(self, options["caller"])

    @asynccontextmanager
    async def relay(self, path, body, **options):
        self.calls.append({"path": path, "body": body, **options})
        async with FakeStream(self, options["caller"]) as stream:
            is_whole_response = path == "/v1/responses" and not json.loads(body).get("stream")
            yield (FakeResponse if is_whole_response else FakeReply)(stream)


class FakeStream:
    def __init__(self, client, caller):
        self.client, self.caller, self.texts, self.finish_reason = client, caller, [], None

    async def __aenter__(self):
        self.client.open_calls += 1
        return self

    async def __aexit__(self, *_):
        self.client.open_calls -= 1
        if self.texts:
            self.caller.on_usage(1, len(self.texts))

    async def __aiter__(self):
        for step in self.client.script:
            if isinstance(step, Exception):
                raise step
            if callable(step):
                await step()
            elif isinstance(step, str):
                self.texts.append(step)
                yield Chunk(0, step, [0])
        self.finish_reason = "stop"

    @property
    def usage(self):
        return Usage(1, len(self.texts))

    def completion(self):
        choice = Choice(0, "".join(self.texts), [0] * len(self.texts), self.finish_reason)
        return Completion((choice,), self.usage)


class FakeReply:
    content_type = "application/json"

    def __init__(self, stream):
        self.stream = stream
        self.status = next((step for step in stream.client.script if type(step) is int), 200)

    async def __aiter__(self):
        async for chunk in self.stream:
            yield chunk.text.encode()


class FakeResponse(FakeReply):
    """The gateway reads a reply of `/v1/responses`, so that one must have its shape."""

    async def __aiter__(self):
        text = "".join([chunk.text async for chunk in self.stream])
        said = {"id": f"msg_{secrets.token_hex(8)}", "role": "assistant", "content": text}
        response = {"id": f"resp_{secrets.token_hex(8)}", "output": [said]}
        yield json.dumps(response).encode() if self.status == 200 else text.encode()


class InProcess(httpx.AsyncClient):
    """An HTTP client of a gateway with these flags. `sent` has its ASGI messages as they leave."""

    def __init__(self, *flags, sdk=None):
        self.sdk = sdk or FakeClient()
        self.sent = []
        args = build_parser().parse_args(list(map(str, flags)))
        self.database = Database(args.database)
        self.gateway = GatewayApp(self.sdk, self.sdk, self.database, read_settings(args))
        self.worker = self.gateway.worker
        super().__init__(transport=httpx.ASGITransport(self.app), base_url="http://localhost")

    async def app(self, scope, receive, send):
        async def record(message):
            self.sent.append(message)
            await send(message)

        await self.gateway.asgi(scope, receive, record)

    async def ask(self, path, **body):
        return await self.post(path, json=body)

    async def upload(self, content, name="in.jsonl", key=None, **fields):
        form = {"data": {"purpose": "batch"} | fields, "files": {"file": (name, content)}}
        return await self.post("/v1/files", headers=key, **form)

    async def listed(self):
        return {card["id"] for card in (await self.get("/v1/models")).json()["data"]}

    def call(self, path, send=lambda _: asyncio.sleep(0), **body):
        """The task of a request that is sent as a server would send it, and its caller's queue."""
        scope = {"type": "http", "method": "POST", "path": path, "headers": []}
        caller = asyncio.Queue()
        caller.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
        return asyncio.create_task(self.app(scope, caller.get, send)), caller


async def forever():
    await asyncio.Event().wait()


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.001)


async def until_status(gateway, path, status, headers=None):
    async with asyncio.timeout(10):
        while (await gateway.get(path, headers=headers)).status_code != status:
            await asyncio.sleep(0.01)

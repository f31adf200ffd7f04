"""The gateway's app in this process, over a stand-in for the SDK."""

import asyncio
import json
from array import array
from types import SimpleNamespace

import httpx

from triton_vllm_client import (
    ModelStatus,
    Retry,
    Tokenized,
    TritonVLLMError,
)
from triton_vllm_client._calls.call import Call
from triton_vllm_client._calls.relay import Reply
from triton_vllm_client._policy import FailurePolicy
from triton_vllm_client._request import PreparedRequest
from triton_vllm_gateway.app import GatewayApp
from triton_vllm_gateway.cli import build_parser, read_settings
from triton_vllm_gateway.store.database import Database
from triton_vllm_protocol.events import Delta, Started, Tokens, Vector
from triton_vllm_protocol.requests import Generate, Pool, Tokenize

CHAT = {"messages": [{"role": "user", "content": "a"}]}
LEAST = {  # what `post` and `call` add to a body
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": CHAT,
    "/v1/responses": {"input": "a"},
    "/v1/messages": CHAT | {"max_tokens": 16},
    "/v1/embeddings": {"input": "a"},
    "/tokenize": {"prompt": "a"},
}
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
    usual["other_tasks"] = () if "task" in fields else ("embed", "transcribe")
    return ModelStatus(name=name, **usual | fields)


class FakeClient:
    """`statuses` holds a status or an error by name. `script` is what every answer does: a text
    is sent, an error raised, and a coroutine function awaited."""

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

    def reply(self, codec, **options):
        request = codec.request
        self.calls.append(
            {
                "request": request,
                "prompt": (request.prompts or [None])[0],
                "reply_model": codec.origin.model,
                **options,
            }
        )
        prepared = PreparedRequest(request, options["model"], options["caller"], options)
        return Reply(codec, ScriptedCall(self, prepared))


class ScriptedCall(Call):
    """The SDK's own, with the script in place of its servers."""

    def __init__(self, client, request):
        loop = asyncio.get_running_loop()
        policy = FailurePolicy(Retry(), loop.time, print, print)
        super().__init__(SimpleNamespace(loop=loop, policy=policy, waiting={}), request)
        self._client, self._playing = client, None

    def _advance(self):
        self._client.open_calls += 1
        self._playing = asyncio.create_task(self._play())

    def _end(self, error):
        if self._playing:
            self._client.open_calls -= 1
            self._playing.cancel()
        super()._end(error)

    async def _play(self):
        if isinstance(payload := self.request.payload, Tokenize):
            self.receive(Tokens(0, list(str(payload.prompts[0]).encode())))
        elif isinstance(payload, Pool):
            self.receive(Vector(0, 0, array("f", [1.0]).tobytes(), 1))
        for step in self._client.script if isinstance(payload, Generate) else ():
            if isinstance(step, TritonVLLMError):
                return self._end(step)
            if callable(step):
                await step()
            else:
                self.receive(Started(0, 1))
                self.receive(Delta(0, 0, step, [0]))
                await asyncio.sleep(0)
        if isinstance(payload, Generate):
            self.receive(Started(0, 1))
            self.receive(Delta(0, 0, "", [], "stop"))
        return self._end(None)


class InProcess(httpx.AsyncClient):
    """An HTTP client of a gateway with these flags. `sent` has its ASGI messages as they leave."""

    def __init__(self, *flags, sdk=None):
        self.sdk = sdk or FakeClient()
        self.sent = []
        args = build_parser().parse_args(list(map(str, flags)))
        self.database = Database(args.database)
        self.gateway = GatewayApp(self.sdk, self.sdk, self.database, read_settings(args))
        self.fastchat = self.gateway.fastchat
        super().__init__(transport=httpx.ASGITransport(self.app), base_url="http://localhost")

    async def app(self, scope, receive, send):
        async def record(message):
            self.sent.append(message)
            await send(message)

        await self.gateway.asgi(scope, receive, record)

    async def post(self, path, *, json=None, **options):
        body = LEAST.get(path, {}) | json if isinstance(json, dict) else json
        return await super().post(path, json=body, **options)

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
        caller.put_nowait(
            {"type": "http.request", "body": json.dumps(LEAST.get(path, {}) | body).encode()}
        )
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

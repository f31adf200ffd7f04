"""One caller of the OpenAI API, with its own key."""

import asyncio
import itertools
import json

import aiohttp

from benchmarks.serving.arena import MODEL_NAME

ROW_TOKENS = 100
JOB_CONCURRENCY = 512  # llm-client's default


def row(number):
    return f"Row {number}: one, two, three,"


def chat(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


def encode(body):
    return json.dumps({"model": MODEL_NAME, **body}, separators=(",", ":")).encode()


class Caller:
    def __init__(self, url, key):
        self.tokens = 0  # that `keep_open` has received
        self.session = aiohttp.ClientSession(
            url,
            headers={"authorization": f"Bearer {key}", "content-type": "application/json"},
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(),
        )

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.session.close()

    async def pieces(self, path, body):
        """A stream's events, or a whole reply as one. Raises `aiohttp.ClientError` for an error."""
        async with self.session.post(path, data=encode(body)) as reply:
            reply.raise_for_status()
            if not body.get("stream"):
                yield await reply.json()
                return
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    if "error" in (event := json.loads(line[6:])):
                        raise aiohttp.ClientPayloadError(str(event["error"]))
                    yield event

    async def keep_open(self, requests, rows=None):
        """Ask for `rows` completions, or without end, that many at a time."""
        numbers = itertools.islice(itertools.count(), rows)
        usage = {"include_usage": True, "continuous_usage_stats": True}
        fields = {"max_tokens": ROW_TOKENS, "ignore_eos": True, "temperature": 0.1, "top_p": 0.95}
        fields |= {"stream": True, "stream_options": usage}

        async def work():
            for number in numbers:
                counted = 0
                async for event in self.pieces("/v1/completions", {"prompt": row(number)} | fields):
                    self.tokens += event["usage"]["completion_tokens"] - counted
                    counted = event["usage"]["completion_tokens"]

        async with asyncio.TaskGroup() as tasks:
            for _ in range(requests):
                tasks.create_task(work())

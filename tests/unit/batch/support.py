"""`llm-client` in this process, with a mock in place of the SDK's `Client`."""

import asyncio
import itertools
import json
import os
import re
import shutil
import signal
import sys
from contextlib import asynccontextmanager
from types import SimpleNamespace

from tests.batch.support import Folder
from tests.support.scripted_engine import answer
from triton_vllm_client import Choice, Chunk, Completion, Embedding, ModelStatus, Tokenized, Usage
from triton_vllm_client.batch.command.cli import main

TASKS = {"embedder": "embed", "reranker": "rerank", "classifier": "classify"}
TASKS["whisper"] = "transcribe"


class InProcess(Folder):
    def __init__(self, path, capfd):
        super().__init__(path, None)
        self._capfd = capfd

    def run(self, *flags, status=0):
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        handlers = {number: signal.getsignal(number) for number in numbers}
        try:
            returned = main(list(map(str, flags)))
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        stdout, stderr = self._capfd.readouterr()
        assert returned == status, stderr
        return SimpleNamespace(stdout=stdout, stderr=stderr)


class MockClient:
    """Gives the scripted engine's answers. `script[prompt]` is awaited before that one's."""

    def __init__(self):
        self.script = {}
        self.calls = []  # each call's prompt and keyword arguments
        self.options, self.max_running = None, 0

    def __call__(self, url, **options):
        self.options = options
        return self

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        pass

    async def models(self):
        return ["embedder", "vllm_model"]

    async def status(self, name=None):
        name = name or self.options["model"]
        return ModelStatus(
            name=name,
            state="serving",
            task=TASKS.get(name, "generate"),
            source="scripted",
            context_length=10,
            max_running=self.max_running,
            adapters=("gamma", "delta"),
        )

    async def tokenize(self, prompt):
        return Tokenized(prompt.split(), prompt)

    async def embed(self, prompt, **options):
        self.calls.append((prompt, options))
        return Embedding([len(prompt)], 1)

    async def rerank(self, query, documents, **options):
        found = SimpleNamespace(score=len(query) / len(documents[0]))
        return SimpleNamespace(results=[found], prompt_tokens=1)

    async def classify(self, prompt, **options):
        self.calls.append((prompt, options))
        return SimpleNamespace(label=prompt.upper(), probability=0.75, prompt_tokens=1)

    async def transcribe(self, audio, language="en", **options):
        self.calls.append((audio, options))
        return SimpleNamespace(text=audio.decode(), language=language, seconds=1.5)

    @asynccontextmanager
    async def relay(self, path, body, **options):
        self.calls.append((path, options))
        asked = json.loads(body)
        if step := self.script.get(asked.get("prompt")):
            await step()
        reply = {"asked": asked, "usage": {"prompt_tokens": 1}}
        if "refuse" in asked:
            yield MockReply(400, {"error": {"message": "refused"}})
        else:
            yield MockReply(200, reply)

    def stream(self, prompt, **options):
        self.calls.append((prompt, options))
        text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
        return MockStream(text, options, self.script.get(text))


class MockReply:
    content_type = "application/json"

    def __init__(self, status, body):
        self.status, self._body = status, body

    async def __aiter__(self):
        yield json.dumps(self._body).encode()


class MockStream:
    def __init__(self, prompt, options, step):
        self._step = step
        limit = options["sampling"]["max_tokens"]
        self._text = answer(prompt, limit, options["lora"])
        self.usage = Usage(len(prompt.split()), len(re.findall(r"\s*\S+", self._text)))
        self._reason = "length" if self.usage.completion_tokens == limit else "stop"

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        pass

    async def __aiter__(self):
        await (self._step() if self._step else asyncio.sleep(0))
        yield Chunk(0, self._text, [], self._reason)

    def completion(self):
        return Completion((Choice(0, self._text, [], self._reason),), self.usage)


async def hang():
    await asyncio.Event().wait()


def send(number):
    async def step():
        signal.raise_signal(number)
        await hang()

    return step


def run_until_killed(folder, flags, fatal_call):
    """Run in a fork that is killed before that storage call. Return whether it got that far."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
    names = {"execute", "executemany", "executescript", "fsync", "ftruncate", "replace", "unlink"}
    names |= {"write", "writelines", "close"}

    def watch(frame, event, function):
        nonlocal fatal_call
        if event == "c_call" and function.__name__ in names:
            place = frame.f_code.co_filename
            fatal_call -= any(part in place for part in ("/writing/", "job_record", "pathlib"))
            if not fatal_call:
                signal.raise_signal(signal.SIGKILL)

    try:
        os.chdir(folder)
        sys.setprofile(watch)
        main(list(flags))
    finally:
        os._exit(0)


def kill_at_every_point(job, name, *flags):
    """Pairs of the results that each kill left, and what the next run made of them."""
    flags = ("--results-file", name, *flags)
    pairs = []
    for point in itertools.count(1):
        folder = shutil.copytree(job.path, job.path.with_name(str(point)))
        if not run_until_killed(folder, flags, point):
            break
        left = (folder / name).read_bytes() if (folder / name).exists() else None
        os.chdir(folder)
        job.run(*flags)
        pairs.append((left, (folder / name).read_bytes()))
    assert len(pairs) > 20
    return pairs

"""An engine that follows directives in the prompt, for faults and edge cases inside real Triton.

`!delay=0.05` sets the seconds a token takes, `!die` and `!stall` end or freeze the engine after
two tokens, `!empty` ends on the first token, `!pad=1000` widens each token, and `!say=TEXT` makes
the rest of the prompt the answer. A file `refuse_build` beside model.json fails each build.
"""

import asyncio
import json
import re
import zlib
from pathlib import Path

from triton_vllm_protocol.errors import InvalidArgumentError, NotFoundError, Reason
from triton_vllm_protocol.events import Delta, Started, Tokens, Vector
from triton_vllm_protocol.requests import Embed, Generate, Tokenize
from triton_vllm_server.engine.interface import EngineFacts

NATURAL_LENGTH = 20
CONTEXT_LENGTH = 100_000

MODEL_PY = f"""\
import os, runpy, sys

sys.path.insert(0, os.environ["TRITON_VLLM_BACKEND_PATH"])
from triton_vllm_server.backend.model import TritonPythonModel as Base


class TritonPythonModel(Base):
    script = runpy.run_path({str(Path(__file__).resolve())!r})
    engine_factory = staticmethod(script["create"])
"""


def answer(prompt, tokens=NATURAL_LENGTH, lora=None, index=0):
    return "".join(_pieces(prompt, tokens, lora, index))


def _pieces(prompt, tokens, lora, index):
    if "!empty" in prompt:
        return [""]
    if "!say=" in prompt:
        return (re.findall(r"\s*\S+|\s+", prompt.partition("!say=")[2]) or [""])[:tokens]
    seed = zlib.crc32(f"{prompt}|{lora or ''}|{index}".encode())
    padding = "." * int(_directive(prompt, "pad"))
    return [f" w{(seed + 7919 * place) % 10_007}{padding}" for place in range(tokens)]


def _directive(prompt, name):
    match = re.search(rf"!{name}=([0-9.]+)", prompt)
    return float(match[1]) if match else 0


def _text_of(request):
    if request.messages is not None:
        return "\n".join(str(message["content"]) for message in request.messages)
    return request.text if request.text is not None else " ".join(map(str, request.token_ids))


def create(settings, placement, stats):
    if (settings.folder / "refuse_build").exists():
        raise RuntimeError("the script refuses to build")
    return ScriptedEngine(settings, stats)


class ScriptedEngine:
    def __init__(self, settings, stats):
        task = "embed" if settings.engine_args.get("runner") == "pooling" else "generate"
        self.facts = EngineFacts(task, settings.engine_args["model"], CONTEXT_LENGTH, False, True)
        self._stats = stats
        self._death = None
        self._stalled = False
        self._working = 0

    async def start(self):
        pass

    async def run(self, job, request, adapter):
        self._working += 1
        self._stats.running = self._working
        try:
            if isinstance(request, Generate):
                await self._generate(job, request, adapter and adapter.name)
            elif isinstance(request, Embed):
                seed = zlib.crc32(str(request.input).encode())
                values = [(seed >> shift & 255) / 256 for shift in (0, 8, 16, 24)]
                job.emit(Vector(job.id, values[: request.dimensions], len(request.input)))
            elif isinstance(request, Tokenize):
                text = _text_of(request)
                job.emit(Tokens(job.id, [len(word) for word in text.split()], text))
            else:
                raise NotFoundError("the scripted engine has no HTTP app")
        finally:
            self._working -= 1
            self._stats.running = self._working

    async def _generate(self, job, request, lora):
        prompt, sampling = _text_of(request), request.sampling
        prompt_tokens = len(prompt.split())
        if prompt_tokens > CONTEXT_LENGTH:
            raise InvalidArgumentError(
                f"the prompt is longer than {CONTEXT_LENGTH} tokens", Reason.CONTEXT_LENGTH
            )
        limit = sampling.get("max_tokens")
        if limit and limit > CONTEXT_LENGTH:  # a way to say "no limit"
            limit = None
        natural = CONTEXT_LENGTH if "!say=" in prompt else NATURAL_LENGTH
        choices = [_pieces(prompt, limit or natural, lora, i) for i in range(sampling.get("n", 1))]
        length = len(choices[0])
        reason = "length" if length == limit and "!empty" not in prompt else "stop"
        points = request.resume if isinstance(request.resume, list) else [request.resume]
        firsts = [len(each.token_ids) if each else 0 for each in points] * len(choices)
        first = min(firsts)
        self._stats.prompt_tokens += prompt_tokens
        for place in range(first, length):
            await self._step(prompt, place - first)
            self._stats.generated_tokens += len(choices)
            is_last = place == length - 1
            if not (request.stream or is_last):
                continue
            start = place if request.stream else first
            if start == first:
                job.emit(Started(job.id, prompt_tokens, prompt_text=prompt if job.echo else None))
            for index, pieces in enumerate(choices):
                if place < firsts[index]:
                    continue
                text, ids = "".join(pieces[start : place + 1]), list(range(start, place + 1))
                job.emit(Delta(job.id, index, text, ids, reason if is_last else None))
        self._stats.finishes[reason] += len(choices)

    async def _step(self, prompt, step):
        await asyncio.sleep(_directive(prompt, "delay"))
        if step == 2 and "!die" in prompt:
            self._death = "its process died"
        if step == 2 and "!stall" in prompt:
            self._stalled = True
        await self.ping()
        self._stats.steps += 1

    async def load_adapter(self, adapter):
        config = json.loads((adapter.folder / "adapter_config.json").read_text())
        if config.get("kills_engine"):
            self._death = "its process died"
        await self.ping()

    async def unload_adapter(self, adapter):
        pass

    async def ping(self):
        if self._death or self._stalled:
            await asyncio.Event().wait()

    def has_work(self):
        return self._working > 0

    def cause_of_death(self):
        return self._death

    def shut_down(self):
        pass

"""An engine that follows directives in the prompt, for faults and edge cases inside real Triton.

`!delay=0.05` sets the seconds a token takes, `!die` and `!stall` end or freeze the engine after
two tokens, `!empty` ends on the first token, `!pad=1000` widens each token, and `!say=TEXT` makes
the rest of the prompt the answer. `!compile=2` spends that long on a first kernel.

A file `refuse_build` beside model.json fails each load, and `hang_build` holds it up, with signs of
progress if it says `downloading`. In model.json, `gib` and `device` give the memory that it needs,
`load_seconds` the time of a load, and `runner` its task.
"""

import asyncio
import dataclasses
import json
import re
import time
import zlib
from array import array
from pathlib import Path

import msgspec

from triton_vllm_protocol.errors import InvalidArgumentError, Reason
from triton_vllm_protocol.events import Delta, Started, Tokens, Transcribed, Vector
from triton_vllm_protocol.requests import Chat, Classify, Generate, Pool, Rerank, Tokenize
from triton_vllm_server.config.planner import Demand, Room
from triton_vllm_server.config.settings import SettingsError
from triton_vllm_server.engine.interface import EngineFacts

NATURAL_LENGTH = 20
CONTEXT_LENGTH = 100_000
_SETTINGS = {"model", "runner", "enable_lora", "gib", "device", "load_seconds"}
_SETTINGS.add("gpu_memory_utilization")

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


def _text_of(prompt):
    if isinstance(prompt, Chat):
        return "\n".join(str(message["content"]) for message in prompt.messages)
    return prompt if isinstance(prompt, str) else " ".join(map(str, prompt))


def _vector(job, request, index, prompt):
    """A document's score is its length, and a text's label its first word."""
    label, tokens = None, 1
    if isinstance(request, Rerank):
        values = [len(prompt)]
    elif isinstance(request, Classify):
        values, label = [0.25, 0.75], prompt.split()[0]
    else:
        seed, tokens = zlib.crc32(str(prompt).encode()), len(prompt)
        values = [(seed >> shift & 255) / 256 for shift in (0, 8, 16, 24)][: request.dimensions]
    return Vector(job.id, index, array("f", values).tobytes(), tokens, label=label)


def create(spec, stats, server):
    return ScriptedEngine(spec, stats)


class ScriptedEngine:
    def __init__(self, spec, stats):
        self.steps = 0
        self._settings, self._placement = spec.settings, spec.placement
        self._stats = stats
        self._death = None
        self._stalled = False
        self._working = 0
        self._compiles_until = 0

    async def describe(self):
        args = self._settings.engine_args
        if typos := args.keys() - _SETTINGS:
            raise SettingsError(f"model.json: unknown key {min(typos)!r}")
        task = args.get("runner", "generate").replace("pooling", "embed")
        settings, weights = self._settings, int(args.get("gib", 0) * 2**30)
        demand = Demand(room=Room(total=1 << 40, budget=settings.max_memory), cache=weights or 1)
        if device := args.get("device"):
            room = Room(
                (device,), 80 << 30, settings.max_memory, self._placement.engines_on_its_gpus
            )
            demand = Demand(room=room, weights=weights, all_contexts=1 << 40)
        share = args.get("gpu_memory_utilization")
        room = msgspec.structs.replace(demand.room, on_demand=settings.on_demand, share=share)
        demand = msgspec.structs.replace(demand, room=room)
        return EngineFacts(
            task, args["model"], CONTEXT_LENGTH, False, True, demand, max_running=600
        )

    async def load(self, allotment):
        if (self._settings.folder / "refuse_build").exists():
            raise RuntimeError("the script refuses to build")
        while (self._settings.folder / "hang_build").exists():
            await asyncio.sleep(0.01)
        await asyncio.sleep(self._settings.engine_args.get("load_seconds", 0))
        facts = await self.describe()
        return dataclasses.replace(facts, fingerprint=facts.source)

    async def run(self, job, request, adapter):
        self._working += 1
        self._stats.running = self._working
        try:
            if isinstance(request, Generate):
                await self._generate(job, request, adapter and adapter.name)
            elif isinstance(request, Pool):
                for index, prompt in enumerate(request.prompts):
                    job.emit(_vector(job, request, index, prompt))
            elif isinstance(request, Tokenize):
                text = _text_of(request.prompts[0])
                job.emit(Tokens(job.id, [len(word) for word in text.split()], text))
            else:
                job.emit(Transcribed(job.id, request.audio.decode(errors="replace"), "en", 1.0))
        finally:
            self._working -= 1
            self._stats.running = self._working

    async def _generate(self, job, request, lora):
        prompt, sampling = _text_of(request.prompts[0]), request.sampling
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
        points = request.resume or [None]
        firsts = [len(each.token_ids) if each else 0 for each in points] * len(choices)
        first = min(firsts)
        self._stats.prompt_tokens += prompt_tokens
        job.usage.prompt_tokens, job.usage.scheduled = prompt_tokens, time.monotonic()
        for place in range(first, length):
            await self._step(prompt, place - first)
            self._stats.generated_tokens += len(choices)
            job.usage.output_tokens += len(choices)
            job.usage.first_token = job.usage.first_token or time.monotonic()
            is_last = place == length - 1
            if not (request.stream or is_last):
                continue
            start = place if request.stream else first
            if start == first:
                job.emit(Started(job.id, prompt_tokens, text=prompt if request.echo else ""))
            for index, pieces in enumerate(choices):
                if place < firsts[index]:
                    continue
                text, ids = "".join(pieces[start : place + 1]), list(range(start, place + 1))
                job.emit(Delta(job.id, index, text, ids, reason if is_last else None))
        self._stats.finishes[reason] += len(choices)

    async def _step(self, prompt, step):
        if step == 0 and (seconds := _directive(prompt, "compile")):
            self._compiles_until = time.monotonic() + seconds
            await asyncio.sleep(seconds)
        await asyncio.sleep(_directive(prompt, "delay"))
        if step == 2 and "!die" in prompt:
            self._death = "its process died"
        if step == 2 and "!stall" in prompt:
            self._stalled = True
        await self.ping()
        self._stats.steps += 1
        self.steps += 1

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
        return not self._working

    async def effort(self):
        marker = self._settings.folder / "hang_build"
        is_downloading = marker.exists() and marker.read_text() == "downloading"
        return (is_downloading or time.monotonic() < self._compiles_until) and time.monotonic()

    async def memory(self):
        return (await self.describe()).memory.size

    def cause_of_death(self):
        return self._death

    async def shut_down(self):
        pass

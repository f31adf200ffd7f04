"""What is measured: each model's engine settings, workloads and contenders."""

import itertools
import os
from dataclasses import dataclass, field

from benchmarks.serving.load import Cell
from tests.support import hub, weights

CONTENDERS = {
    "bare": "Bare `AsyncLLM`",
    "vllm-serve": "`vllm serve`",
    "vllm-serve-8": "`vllm serve --stream-interval 8`",
    "llama.cpp": "llama.cpp, 16-bit",
    "llama.cpp-q8": "llama.cpp, Q8_0",
    "llama.cpp-q4": "llama.cpp, Q4_0",
    "sdk": "SDK",
    "llm-client": "`llm-client`",
    "plain-1": "Plain gRPC client, one token a piece",
    "plain": "Plain gRPC client",
    "gateway-1": "Gateway, one token a piece",
    "gateway": "Gateway",
    "gateway-int8": "Gateway, `weight_bits` 8",
    "gateway-int4": "Gateway, `weight_bits` 4",
    "gateway-q8": "Gateway, Q8_0 file",
    "gateway-q4": "Gateway, Q4_0 file",
}
GGUF_KINDS = {"llama.cpp": "f16", "llama.cpp-q8": "q8_0", "llama.cpp-q4": "q4_0"}
WEIGHT_BITS = {"gateway-int8": 8, "gateway-int4": 4}
OUR_GGUF_KINDS = {"gateway-q8": "q8_0", "gateway-q4": "q4_0"}
OURS = ("sdk", "llm-client", "plain-1", "plain", "gateway-1", "gateway")
HEADLINE = Cell(streams=256, streamed=True, requests=512, max_tokens=128)

_ROUTES = ("chat", "responses", "messages")
_PARSED = ("tools", "reasoning")
MODES = ("streamed", "whole", *_ROUTES, *_PARSED, "job", "reading", "sampled", "context")

TINY = {"tiny": [], "tiny-parsers": ["<think>", "</think>", "<tool_call>", "</tool_call>"]}
"""The one-layer models, and the further tokens that each needs."""
_SOURCES = {"smollm": weights.SMOLLM, "smollm-360": "HuggingFaceTB/SmolLM2-360M-Instruct"}
_JOB = Cell(streams=256, streamed=True, requests=3072, max_tokens=128)
_READING = Cell(streams=8, streamed=True, requests=8, max_tokens=1, prompt_words=400)
_CONTEXT = Cell(1, True, requests=1, max_tokens=64, context_words=4000, sampled=True)
_HTTP = {"vllm-serve", "vllm-serve-8", "gateway-1", "gateway"}
_FOR_CPUS = {*GGUF_KINDS, *WEIGHT_BITS, *OUR_GGUF_KINDS}
_ENGINES_ON_A_GPU = 4
_MIB = 1 << 20


def peers_of(name):
    """A busy server of ours sends plain clients and the gateway up to 8 tokens a piece, unless
    they ask for one, so `--stream-interval 8` is their like."""
    return {
        "bare": ("vllm-serve",),
        "sdk": ("vllm-serve", "bare"),
        "llm-client": ("bare",),
        "plain-1": ("vllm-serve",),
        "plain": ("vllm-serve", "vllm-serve-8"),
        "gateway-1": ("vllm-serve",),
        "gateway": ("llama.cpp", "vllm-serve", "vllm-serve-8"),
        "gateway-int8": ("llama.cpp-q8",),
        "gateway-int4": ("llama.cpp-q4",),
        "gateway-q8": ("llama.cpp-q8",),
        "gateway-q4": ("llama.cpp-q4",),
    }.get(name, ())


@dataclass(frozen=True)
class Match:
    cell: Cell
    contenders: tuple[str, ...]
    repeats: int


@dataclass
class Suite:
    """Contenders that are up together. `settings` and `env` reach every engine alike."""

    name: str
    tuning: str  # "matched" or "untuned"; "attached" for a server that is not ours to set
    matches: list[Match]
    settings: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)
    adapters: dict = field(default_factory=dict)

    @property
    def contenders(self):
        playing = {name for match in self.matches for name in match.contenders}
        return [name for name in CONTENDERS if name in playing]


def plan(options, device):
    """The suites that the command line asks for."""
    if options.attach:
        name = (options.models or ["tiny"])[0]
        return [Suite(name, "attached", _matches(name, "attached", options, device))]
    usual_tunings = {"tiny": ["matched"], "tiny-parsers": ["matched"], "smollm-360": ["untuned"]}
    suites = [
        build(name, tuning, _matches(name, tuning, options, device), device, options.engine_arg)
        for name in options.models or [*TINY, *_SOURCES]
        for tuning in options.settings or usual_tunings.get(name, ["matched", "untuned"])
    ]
    return [suite for suite in suites if suite.matches]


def build(name, tuning, matches, device, engine_args=()):
    source = weights.tiny_weights(markers=TINY[name]) if name in TINY else _SOURCES.get(name, name)
    if os.path.isdir(source):
        source = os.path.abspath(source)
    else:
        hub.download(source)
    suite = Suite(name, tuning, matches, {"model": source})
    if name == "tiny-parsers":
        suite.settings |= {"enable_auto_tool_choice": True, "tool_call_parser": "hermes"}
        suite.settings["reasoning_parser"] = "qwen3"
    if device == "gpu":
        suite.settings["gpu_memory_utilization"] = 0.8 / _ENGINES_ON_A_GPU
    if tuning == "matched":
        suite.settings |= {"max_model_len": 2048, "max_num_seqs": 256}
        suite.settings["max_num_batched_tokens"] = 4096  # its default depends on the entry point
        if name in (*TINY, "smollm") or device == "cpu":
            suite.settings["dtype"] = "float32"
        if device == "cpu":
            _match_on_cpu(suite)
    for seed, adapter in enumerate(_adapter_names(suite.matches), 1):
        suite.adapters[adapter] = str(weights.make_adapter(source, seed=seed))
        suite.settings |= {"enable_lora": True, "max_loras": 2}
    suite.settings |= dict(engine_args)
    return suite


def _match_on_cpu(suite):
    is_tiny = suite.name in TINY
    suite.settings |= {
        "distributed_executor_backend": "uni",
        "enforce_eager": True,
        "kv_cache_memory_bytes": (128 if is_tiny else 1024) * _MIB,
    }
    threads = 1 if is_tiny else len(os.sched_getaffinity(0))
    suite.env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": str(threads)}


def _adapter_names(matches):
    return sorted({name for match in matches for name in match.cell.adapters})


def _matches(name, tuning, options, device):
    is_tiny, is_matched_smollm = name == "tiny", (name, tuning) == ("smollm", "matched")
    if is_tiny:
        streams, modes = [HEADLINE.streams], ["streamed", *_ROUTES, "job"]
    elif name == "tiny-parsers":
        streams, modes = [HEADLINE.streams], _PARSED
    elif is_matched_smollm:
        streams, modes = [1, 16, 64], ["sampled", "reading"]
    else:
        streams, modes = [1, 4, 16, 64], ["sampled", "streamed", "reading", "context"]
    grid = itertools.product(
        options.modes or modes,
        options.streams or streams,
        options.adapters or (["without", "with"] if is_matched_smollm else ["without"]),
    )
    matches = {}
    for mode, count, adapters in grid:
        cell = _cell(name, count, mode, adapters, options)
        if contenders := _contenders(name, tuning, cell, options, device):
            is_slow = mode == "job" or name == "smollm-360"
            matches[cell] = Match(cell, contenders, options.repeats or (2 if is_slow else 3))
    return list(matches.values())


def _cell(name, streams, mode, adapters, options):
    if fixed := {"job": _JOB, "reading": _READING, "context": _CONTEXT}.get(mode):
        return fixed
    if name in TINY and streams <= HEADLINE.streams:
        requests, max_tokens = 2 * streams, HEADLINE.max_tokens
    elif name in TINY or name in _SOURCES:
        requests, max_tokens = streams, 64
    else:
        requests, max_tokens = 4 * streams, 128
    return Cell(
        streams,
        mode != "whole",
        max(streams, options.requests or requests),
        options.max_tokens or max_tokens,
        ("alpha", "beta") if adapters == "with" else (),
        route=mode if mode in _ROUTES + _PARSED else "completions",
        sampled=mode == "sampled",
    )


def _contenders(name, tuning, cell, options, device):
    if options.contenders:
        chosen = set(options.contenders)
    elif tuning == "untuned":
        peers = (*GGUF_KINDS, *WEIGHT_BITS) if device == "cpu" else ["vllm-serve"]
        chosen = {"gateway", *peers}
    elif name == "smollm":
        chosen = {"vllm-serve", "gateway"}
    elif cell == _JOB:
        chosen = {"bare", "llm-client"}
    else:
        chosen = set(CONTENDERS) - _FOR_CPUS - {"llm-client"}
    if tuning == "attached":
        chosen &= set(OURS)
    if device != "cpu" or cell.adapters:
        chosen -= _FOR_CPUS
    if cell.route != "completions" or cell.sampled:
        chosen &= _HTTP | _FOR_CPUS
    if cell.route in ("responses", "messages"):
        chosen -= _FOR_CPUS
    if not cell.streamed:
        chosen -= {"vllm-serve-8", "plain-1", "gateway-1"}  # whole answers have no pieces
    if cell.adapters:
        chosen.discard("llm-client")  # a file of plain prompts goes to one adapter
    return tuple(name for name in CONTENDERS if name in chosen)

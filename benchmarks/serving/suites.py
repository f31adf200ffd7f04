"""What is measured: each model's engine settings, workloads and contenders."""

import itertools
import os
from dataclasses import dataclass, field

from benchmarks.serving.load import Cell
from tests.support import weights

CONTENDERS = {
    "bare": "Bare `AsyncLLM`",
    "vllm-serve": "`vllm serve`",
    "vllm-serve-8": "`vllm serve --stream-interval 8`",
    "sdk": "SDK",
    "llm-client": "`llm-client`",
    "plain-1": "Plain gRPC client, one token a piece",
    "plain": "Plain gRPC client",
    "gateway-1": "Gateway, one token a piece",
    "gateway": "Gateway",
}
OURS = ("sdk", "llm-client", "plain-1", "plain", "gateway-1", "gateway")
HEADLINE = Cell(streams=256, streamed=True, requests=512, max_tokens=128)

_ENGINES_ON_A_GPU = 4
_MIB = 1 << 20


def peer_of(name, streamed):
    """The `vllm serve` whose pieces are like this contender's: a busy server of ours sends plain
    clients and the gateway up to 8 tokens a piece, unless they ask for one."""
    return "vllm-serve-8" if streamed and name in ("plain", "gateway") else "vllm-serve"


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
        return [Suite(name, "attached", _matches(name, "attached", options))]
    suites = [
        build(name, tuning, _matches(name, tuning, options), device, options.engine_arg)
        for name in options.models or ["tiny", "smollm"]
        for tuning in options.settings
        or (["matched"] if name == "tiny" else ["matched", "untuned"])
    ]
    return [suite for suite in suites if suite.matches]


def build(name, tuning, matches, device, engine_args=()):
    source = (
        weights.tiny_weights() if name == "tiny" else {"smollm": weights.SMOLLM}.get(name, name)
    )
    source = os.path.abspath(source) if os.path.isdir(source) else source
    suite = Suite(name, tuning, matches, {"model": source})
    if device == "gpu":
        suite.settings["gpu_memory_utilization"] = 0.8 / _ENGINES_ON_A_GPU
    if tuning == "matched":
        suite.settings |= {"max_model_len": 2048, "max_num_seqs": 256}
        suite.settings["max_num_batched_tokens"] = 4096  # its default depends on the entry point
        if name in ("tiny", "smollm") or device == "cpu":
            suite.settings["dtype"] = "float32"
        if device == "cpu":
            _match_on_cpu(suite)
    for seed, adapter in enumerate(_adapter_names(suite.matches), 1):
        suite.adapters[adapter] = str(weights.make_adapter(source, seed=seed))
        suite.settings |= {"enable_lora": True, "max_loras": 2}
    suite.settings |= dict(engine_args)
    return suite


def _match_on_cpu(suite):
    is_tiny = suite.name == "tiny"
    suite.settings |= {
        "distributed_executor_backend": "uni",
        "enforce_eager": True,
        "kv_cache_memory_bytes": (128 if is_tiny else 1024) * _MIB,
    }
    threads = 1 if is_tiny else len(os.sched_getaffinity(0))
    suite.env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": str(threads)}


def _adapter_names(matches):
    return sorted({name for match in matches for name in match.cell.adapters})


def _matches(name, tuning, options):
    is_tiny, is_matched_smollm = name == "tiny", (name, tuning) == ("smollm", "matched")
    grid = itertools.product(
        options.streams or ([1, 16, 256, 2048] if is_tiny else [1, 16, 64]),
        options.modes or (["streamed", "whole"] if is_tiny else ["streamed"]),
        options.adapters or (["without", "with"] if is_matched_smollm else ["without"]),
    )
    matches = []
    for streams, mode, adapters in grid:
        cell = _cell(name, tuning, streams, mode, adapters, options)
        contenders = _contenders(name, tuning, cell, options)
        is_quick = is_tiny and (cell == HEADLINE or streams < HEADLINE.streams)
        repeats = options.repeats or (3 if is_quick else 2)
        if contenders:
            matches.append(Match(cell, contenders, repeats))
    return matches


def _cell(name, tuning, streams, mode, adapters, options):
    if name == "tiny" and streams <= HEADLINE.streams:
        requests, max_tokens = 2 * streams, HEADLINE.max_tokens
    elif name == "tiny":
        requests, max_tokens = streams, 32
    elif name == "smollm":
        requests, max_tokens = streams, 32 if tuning == "untuned" else 16
    else:
        requests, max_tokens = 4 * streams, 128
    return Cell(
        streams,
        mode == "streamed",
        max(streams, options.requests or requests),
        options.max_tokens or max_tokens,
        ("alpha", "beta") if adapters == "with" else (),
    )


def _contenders(name, tuning, cell, options):
    if options.contenders:
        chosen = set(options.contenders)
    elif tuning == "untuned":
        chosen = {"vllm-serve", "sdk"}
    elif name == "smollm":
        chosen = {"bare", "vllm-serve", "sdk", "plain-1", "gateway-1"}
    else:
        chosen = set(CONTENDERS)
    if tuning == "attached":
        chosen &= set(OURS)
    if not cell.streamed:
        chosen -= {"vllm-serve-8", "plain-1", "gateway-1"}  # whole answers have no pieces
    if cell.adapters:
        chosen.discard("llm-client")  # a file of plain prompts goes to one adapter
    return tuple(name for name in CONTENDERS if name in chosen)

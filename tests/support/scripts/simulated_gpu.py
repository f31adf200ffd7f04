"""Drives our real scheduler with the step times of a GPU, and prints what callers got.

The times are estimates from each card's arithmetic and bandwidth. Nothing here has touched one.
"""

import collections
import itertools
import json
import os
import sys
import time
from types import SimpleNamespace

os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_HOST_IP": "127.0.0.1"}

import torch
from vllm import LLM, PoolingParams, SamplingParams
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from triton_vllm_server.engine.patches.module_scan import survive_the_module_scan
from triton_vllm_server.engine.scheduling import scheduler as ours
from triton_vllm_server.engine.scheduling.fair_queue import FairQueue, ticket

CLOCK, NUMBERS, VECTOR = SimpleNamespace(now=0.0), itertools.count(), torch.zeros(1)
ours.time = SimpleNamespace(
    **dict.fromkeys(["time", "monotonic", "perf_counter"], lambda: CLOCK.now)
)
ours.current_platform = SimpleNamespace(is_cpu=lambda: False)
LOADS = {  # a step's fixed seconds, those of a row, and the tokens of a prompt and of an answer
    "Llama-3.1-8B on an H100, long prompts": (0.008, 25e-6, 4000, 16),
    "The same with a hybrid's blocks of 528 tokens": (0.008, 25e-6, 4000, 16),
    "Llama-3.1-70B on four, long prompts": (0.016, 55e-6, 4000, 16),
    "A BERT-large embedder, documents of 512 tokens": (0.005, 2e-6, 512, 0),
}


def core_of(is_pooling):
    llm = LLM(
        sys.argv[1],
        **({"runner": "pooling", "enable_chunked_prefill": False} if is_pooling else {}),
        hf_overrides={"max_position_embeddings": 8192},
        enforce_eager=True,
        enable_prefix_caching=False,
        block_size=32,
        num_gpu_blocks_override=1 << 15,
        kv_cache_memory_bytes=1 << 30,
        max_num_seqs=1024,
        max_num_batched_tokens=8192,
        distributed_executor_backend="uni",
        worker_cls="triton_vllm_server.engine.cpu.worker.Worker",
    )
    return llm.llm_engine.engine_core.engine_core


def run(core, load, callers, open_requests, steps, aligned=0):
    """Tokens a second, and the longest step, once the first fifth has passed."""
    fixed, row, prompt, answer = load
    usual = core.scheduler
    core.vllm_config.cache_config.num_gpu_blocks = usual.kv_cache_config.num_blocks
    core.vllm_config.scheduler_config.long_prefill_token_threshold = 0
    parts = (core.vllm_config, usual.kv_cache_config, core.structured_output_manager)
    scheduler = ours.FairScheduler(*parts, block_size=usual.block_size)
    if aligned:  # as vLLM cuts a hybrid's prompts

        def split(request, tokens, *_):
            ends = request.num_computed_tokens + tokens >= request.num_tokens
            return tokens if ends else tokens // aligned * aligned

        scheduler.need_mamba_block_aligned_split, scheduler.block_size = True, aligned
        scheduler._mamba_block_aligned_split = split

    def send(caller):
        params = SamplingParams(max_tokens=answer, ignore_eos=True) if answer else None
        pooling = None if answer else PoolingParams(task="embed")
        place = ticket(str(caller), 0, background=False)
        id = f"{caller}-{next(NUMBERS)}"
        scheduler.add_request(
            Request(id, [3] * prompt, params, pooling, arrival_time=CLOCK.now, priority=place)
        )

    for number in range(open_requests):
        send(number % callers)
    taken = []
    for _ in range(steps):
        ids = list((step := scheduler.schedule()).num_scheduled_tokens)
        taken.append((rows := step.total_num_scheduled_tokens, fixed + row * rows))
        CLOCK.now += taken[-1][1]
        tokens = [[3] * (answer and not scheduler.requests[id].is_prefill_chunk) for id in ids]
        output = ModelRunnerOutput(ids, dict(zip(ids, itertools.count())), tokens)
        output.pooler_output = None if answer else [VECTOR] * len(ids)
        for outputs in scheduler.update_from_output(step, output).values():
            for each in outputs.outputs:
                if each.finish_reason is not None:
                    send(each.request_id.partition("-")[0])
    rows, seconds = zip(*taken[steps // 5 :], strict=True)
    return sum(rows) / sum(seconds), max(seconds)


def queue_milliseconds(core, callers):
    """In `FairQueue` for each step, with as many requests waiting as running."""
    spent, steps = collections.Counter(), 640

    def timed(method):
        def call(*args):
            spent["depth"] += 1
            began = time.perf_counter()
            result = method(*args)
            spent["depth"] -= 1
            spent["seconds"] += (time.perf_counter() - began) * (not spent["depth"])
            return result

        return call

    for name in ("add_request", "peek_request", "pop_request", "charge", "must_yield"):
        setattr(FairQueue, name, timed(getattr(FairQueue, name)))
    run(core, (0.008, 25e-6, 20, 200), callers, 2048, steps)
    return 1000 * spent["seconds"] / steps


survive_the_module_scan()
cores, found = {each: core_of(each) for each in (False, True)}, {}
for name, load in LOADS.items():
    sides = (run(cores[not load[3]], load, n, 64, 300, 528 * ("hybrid" in name)) for n in (1, 64))
    (alone, _), (shared, longest) = sides
    found[name] = {"share": shared / alone, "longest_step": longest}
print(json.dumps({"loads": found, "queue_ms": queue_milliseconds(cores[False], 1000)}))

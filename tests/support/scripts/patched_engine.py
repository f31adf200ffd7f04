"""Runs vLLM in this process with our changes, and prints what each of them has done."""

import inspect
import json
import os
import sys
import threading
from pathlib import Path
from unittest import mock

from triton_vllm_server.engine import internals
from triton_vllm_server.engine.lasting.settings import offloading

os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_HOST_IP": "127.0.0.1"}

from vllm import LLM, SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.engine import utils

from triton_vllm_server.engine.offload.work import working_for
from triton_vllm_server.engine.patches import fork_core, grammar_check
from triton_vllm_server.engine.patches.renderer_threads import share_renderer_threads

llm = LLM(
    sys.argv[1],
    dtype="float32",
    enforce_eager=True,
    kv_cache_memory_bytes=64 << 20,
    distributed_executor_backend="uni",
    worker_cls="triton_vllm_server.engine.cpu.worker.Worker",
    scheduler_cls="triton_vllm_server.engine.scheduling.scheduler.Scheduler",
)
core, config = llm.llm_engine.engine_core.engine_core, llm.llm_engine.vllm_config


def decode_slots():
    blocks, found = core.scheduler.kv_cache_manager.coordinator, {}
    greedy = SamplingParams(temperature=0, max_tokens=400)
    with mock.patch.object(blocks, "allocate_new_blocks", wraps=blocks.allocate_new_blocks) as spy:
        (first,) = llm.generate({"prompt_token_ids": [0, 9]}, greedy)
    found["searches"], tokens = spy.call_count, [0, 9, *first.outputs[0].token_ids]
    (again,) = llm.generate({"prompt_token_ids": tokens}, greedy)
    return found | {"tokens": tokens[2:], "cached": again.num_cached_tokens}


def is_refused(check):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(regex="("))
    try:
        check(params)
    except Exception:
        return True
    return False


def grammars():
    def by_vllm(params):
        llm.llm_engine.input_processor.process_inputs("", [0], params, ("generate",))

    def by_us(params):
        grammar_check.validate_grammar(config, params, llm.get_tokenizer())

    before = is_refused(by_vllm)
    grammar_check.leave_grammars_to_us()
    return [before, is_refused(by_vllm), is_refused(by_us)]


def renderer_threads():
    share_renderer_threads(llm.renderer)
    names = []
    for size in (10, 1 << 20):
        with working_for("caller", size):
            names.append(llm.renderer._executor.submit(threading.current_thread).result().name)
    return names


def fork():
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # as vLLM sets it on a CPU
    before = utils.get_mp_context().get_start_method()
    fork_core.fork_the_core(iter([True, False]).__next__)
    return [before, *(utils.get_mp_context().get_start_method() for _ in range(2))]


def offloading_for_a_gpu():
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.v1.kv_offload.factory import OffloadingSpecFactory
    from vllm.v1.kv_offload.tiering.factory import SecondaryTierFactory

    transfer = offloading(Path("folder"), 1 << 30)
    [tier] = (extra := transfer.kv_connector_extra_config)["secondary_tiers"]
    kind = SecondaryTierFactory._registry[tier.pop("type")]()
    inspect.signature(kind).bind_partial(**tier)
    spec = OffloadingSpecFactory._registry[extra["spec_name"]]()
    return [
        each.__name__ for each in (KVConnectorFactory.get_connector_class(transfer), spec, kind)
    ]


found = {"decode_slots": decode_slots(), "grammar_check": grammars(), "fork_core": fork()}
found |= {"renderer_threads": renderer_threads(), "offloading": offloading_for_a_gpu()}
print(json.dumps(found | {"cpu_internals": list(internals.compare(internals.CPU_INTERNALS))}))

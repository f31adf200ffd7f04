"""Between vLLM's settings and the planner: what a model would take, and what it is given."""

import contextlib
import logging
import math
import os
import subprocess
import sys
from typing import Any, Final

from vllm.platforms import current_platform

from triton_vllm_server.config import machine
from triton_vllm_server.config.placement import Placement
from triton_vllm_server.config.planner import CUDA_CONTEXT, MAIN_MEMORY, Allotment, Demand, Room
from triton_vllm_server.config.settings import Settings, SettingsError
from triton_vllm_server.engine.checkpoint import sizes

_log = logging.getLogger(__name__)

_MIB, _GIB = 1 << 20, 1 << 30
_PROCESS_BYTES: Final = 500 * _MIB
_GPU_WORK: Final = 512 * _MIB  # libraries' kernels and workspaces
_GRAPHS_A_LAYER: Final = 32 * _MIB
_TOWER_WORK: Final = 2 * _GIB
_LOGIT_BYTES: Final = 16  # the sampler holds four copies in float32
_FITTED_CONTEXT: Final = 2048  # the least, where vLLM is to fit the context to the memory
_ASK_THE_DRIVER: Final = """
import ctypes
driver, total = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t()
assert not driver.cuInit(0) and not driver.cuDeviceTotalMem_v2(ctypes.byref(total), 0)
print(total.value)
"""


def room_of(settings: Settings, placement: Placement, args: Any, gpu_bytes: int = 0) -> Room:
    """`gpu_bytes` are those of a card that need not be there."""
    share = (
        args.gpu_memory_utilization if "gpu_memory_utilization" in settings.engine_args else None
    )
    terms = (settings.on_demand, share)
    if current_platform.is_cpu() and not gpu_bytes:
        total = machine.usable_memory()
        return Room((MAIN_MEMORY,), total, settings.max_memory, placement.engines, *terms)
    devices, total = tuple(f"GPU {each}" for each in placement.gpus), gpu_bytes or gpu_memory()
    return Room(devices, total, settings.max_memory, placement.engines_on_its_gpus, *terms)


def gpu_memory() -> int:
    """Without starting CUDA in this process, which could then not fork."""
    if not current_platform.is_cuda_alike() or not current_platform.device_count():
        return 0
    with contextlib.suppress(Exception):  # NVML will not say, of a MIG slice or a DGX Spark
        if "MIG-" not in os.environ.get("CUDA_VISIBLE_DEVICES", ""):
            return int(current_platform.get_device_total_memory())
    asked = subprocess.run([sys.executable, "-c", _ASK_THE_DRIVER], capture_output=True, text=True)
    if asked.returncode:
        raise SettingsError("NVIDIA's driver does not say how much memory the GPU has")
    return int(asked.stdout)


def demand_of(model: Any, args: Any, room: Room, bits: int | None) -> Demand:
    """`model` is vLLM's `ModelConfig`."""
    workers = args.tensor_parallel_size * args.pipeline_parallel_size
    tokens, sequences = _batch_of(args, room)
    element = model.dtype.itemsize
    is_fitted = getattr(model, "original_max_model_len", None) == -1
    context = min(model.max_model_len, _FITTED_CONTEXT) if is_fitted else model.max_model_len
    cached = 1 if str(args.kv_cache_dtype).startswith("fp8") else element
    one, full = (
        cached * sizes.cached_values(model, n, tokens) for n in (context, model.max_model_len)
    )
    is_pooling = model.runner_type == "pooling"
    weights = sizes.weight_bytes(model, bits, keeps_head=room.is_gpu)
    weights += element * sizes.adapter_values(model, args)
    if not room.is_gpu:
        gibibytes = os.environ.get("VLLM_CPU_KVCACHE_SPACE")  # which wins over vLLM's argument
        given = int(gibibytes) * _GIB if gibibytes else args.kv_cache_memory_bytes
        work, given = workers * _PROCESS_BYTES, given and given * workers
    else:
        # A head of the cache is not split, so with few of them each worker holds a copy.
        heads = min(args.tensor_parallel_size, model.get_total_num_kv_heads())
        one, full = (each // (heads * args.pipeline_parallel_size) for each in (one, full))
        weights, given = weights // workers, args.kv_cache_memory_bytes
        work = _GPU_WORK + element * max(tokens, context * is_pooling) * sizes.active_values(model)
        work += 0 if is_pooling else _LOGIT_BYTES * sequences * model.get_vocab_size()
        work += 0 if args.enforce_eager else _GRAPHS_A_LAYER * model.get_total_num_hidden_layers()
        work += _TOWER_WORK * model.is_multimodal_model
    batch = math.ceil(tokens / context) if is_pooling and room.is_gpu else 1
    caches = {"one_context": one, "all_contexts": full * (batch if is_pooling else sequences)}
    return Demand(room=room, weights=weights, work=work, cache=given, **caches)


def _batch_of(args: Any, room: Room) -> tuple[int, int]:
    """The tokens and the sequences of a step. vLLM's defaults go by the size of the card."""
    is_large = room.is_gpu and room.total >= 70 * _GIB
    tokens = (16384 if room.total >= 160 * _GIB else 8192) if is_large else 2048
    return args.max_num_batched_tokens or tokens, args.max_num_seqs or (1024 if is_large else 256)


def apply_allotment(config: Any, room: Room, allotment: Allotment) -> None:
    cache = config.cache_config
    if not room.is_gpu:
        cache.kv_cache_memory_bytes = allotment.cache // config.parallel_config.world_size
    elif room.total:
        # vLLM wants that much to be free, also where it is told the size of its cache.
        cache.gpu_memory_utilization = round((allotment.size - CUDA_CONTEXT) / room.total, 5)
        if not allotment.is_measured:
            cache.kv_cache_memory_bytes = allotment.cache
    _log.info("it gets %d MiB, with a KV cache of %d", allotment.size >> 20, allotment.cache >> 20)

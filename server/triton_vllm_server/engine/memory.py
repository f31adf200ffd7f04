"""How much memory an engine will take, worked out before any weights are loaded."""

from pathlib import Path
from typing import Any, Final

from vllm.platforms import current_platform

from triton_vllm_server.config import machine
from triton_vllm_server.config.placement import Placement
from triton_vllm_server.config.settings import Settings, SettingsError
from triton_vllm_server.engine.checkpoint.identity import local_folder
from triton_vllm_server.engine.interface import MAIN_MEMORY, MemoryNeed

_MIB: Final = 1 << 20
_SHARED_BYTES: Final = 900 * _MIB
"""vLLM's code, which all engines share with the warm parent."""
_PROCESS_BYTES: Final = 500 * _MIB
"""What an engine's processes hold on a CPU beside weights and KV cache."""
_GPU_WORKING_BYTES: Final = 2048 * _MIB
"""CUDA's context, activations and graphs."""
_UNBUDGETED_SHARE: Final = 0.8
_CACHE_SHARE: Final = 1 / 8
"""Of what the weights leave, what the KV cache takes. There is other work too."""
_MAX_SEQUENCES: Final = 256
_BLOCK_TOKENS: Final = 128


def main_memory_for(settings: Settings, placement: Placement) -> float:
    """What a CPU engine's defaults go by. Models on demand take turns with all of it."""
    total = settings.max_memory - _SHARED_BYTES if settings.max_memory else machine.usable_memory()
    return total if settings.on_demand else total * placement.memory_share


def count_parameters(model: Any) -> int:
    """An estimate from the configuration, since the weights may not be downloaded yet."""
    hidden = model.get_hidden_size()
    config = model.hf_text_config
    inner = getattr(config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * hidden
    if experts := model.get_num_experts():
        inner = experts * (getattr(config, "moe_intermediate_size", None) or inner)
    layer = 4 * hidden * hidden + 3 * hidden * inner
    return int(model.get_total_num_hidden_layers() * layer + model.get_vocab_size() * hidden)


def cache_bytes(model: Any, sequences: int | None, element_bytes: int, spare: float) -> int:
    """At least one full context, and no more than a full batch could use."""
    width = model.get_total_num_kv_heads() * model.get_head_size()
    token_bytes = 2 * model.get_total_num_hidden_layers() * width * element_bytes
    heard = getattr(model.hf_config, "max_source_positions", 0)  # Whisper caches its audio too
    context_bytes = token_bytes * (model.max_model_len + heard + 2 * _BLOCK_TOKENS)
    useful = context_bytes * (1 if model.runner_type == "pooling" else sequences or _MAX_SEQUENCES)
    return int(max(context_bytes, min(useful, spare * _CACHE_SHARE), 64 * _MIB))


def plan_memory(config: Any, settings: Settings, placement: Placement) -> MemoryNeed:
    """On a GPU this also sets vLLM's share of it, unless model.json does."""
    workers = config.parallel_config.world_size
    if current_platform.is_cpu():
        each = config.cache_config.kv_cache_memory_bytes + _PROCESS_BYTES
        size = _weight_bytes(config.model_config, settings.weight_bits) + workers * each
        total = settings.max_memory or int(machine.usable_memory() * _UNBUDGETED_SHARE)
        return MemoryNeed((MAIN_MEMORY,), size, total, _SHARED_BYTES)
    devices = tuple(f"GPU {each}" for each in placement.gpus)
    if not current_platform.is_cuda_alike() or not current_platform.device_count():
        return MemoryNeed(devices)  # such as a head node whose workers are all elsewhere
    capacity = current_platform.get_device_total_memory()
    limit = min(settings.max_memory or capacity, capacity)
    if "gpu_memory_utilization" not in settings.engine_args:
        share = _gpu_share(config, settings, placement, capacity, limit)
        config.cache_config.gpu_memory_utilization = share
    return MemoryNeed(devices, int(capacity * config.cache_config.gpu_memory_utilization), limit)


def _gpu_share(
    config: Any, settings: Settings, placement: Placement, capacity: int, limit: int
) -> float:
    most: float = min(config.cache_config.gpu_memory_utilization, limit / capacity)
    if settings.on_demand:  # only what it needs, so that others can be awake beside it
        model, workers = config.model_config, config.parallel_config.world_size
        weights, sequences = _weight_bytes(model), config.scheduler_config.max_num_seqs
        cache = cache_bytes(model, sequences, model.dtype.itemsize, limit * workers - weights)
        needed: float = ((weights + cache) / workers + _GPU_WORKING_BYTES) / capacity
        return min(needed, max(most, weights / workers / capacity))
    if placement.gpu_share is None:
        return most
    if placement.gpu_share < 0.01:
        raise SettingsError(
            "the other models on its GPU leave it no memory: lower their gpu_memory_utilization, "
            "or set this one's"
        )
    return placement.gpu_share * limit / capacity


def _weight_bytes(model: Any, bits: int | None = None) -> int:
    """The files tell of picture towers and quantization, but may have yet to be downloaded."""
    stored = sum(file.stat().st_size for file in _checkpoint(model))
    if model.quantization:
        return stored or count_parameters(model)
    stored_type = getattr(model.hf_config, "dtype", None) or model.dtype
    parameters = stored // getattr(stored_type, "itemsize", 2) or count_parameters(model)
    if not bits:
        return int(parameters * model.dtype.itemsize)
    tables = 2 * model.get_vocab_size() * model.get_hidden_size()  # which keep 8 or 16 bits
    return int(parameters * (bits + 0.5) / 8 + tables)


def _checkpoint(model: Any) -> list[Path]:
    folder = local_folder(model.model, model.revision)
    return [file for file in folder.glob("model*.safetensors") if file.exists()] if folder else []

"""How large a model is, by its configuration. Its weights may not have been downloaded."""

import contextlib
from typing import Any, Final

import torch
import transformers

from triton_vllm_server.engine.checkpoint.identity import local_folder
from triton_vllm_server.engine.checkpoint.quantized.grids import stored_quantization

_SPARE_TOKENS: Final = 256  # blocks that are only partly used
_BITS_BY_METHOD: Final = {"mxfp4": 4, "modelopt_fp4": 4, "bitsandbytes": 4}
_SCALE_BITS: Final = 0.5  # for each quantized weight


def count_parameters(model: Any) -> int:
    """`model` is vLLM's `ModelConfig`."""
    is_plain = not (model.quantization or stored_quantization(model))
    if is_plain and (stored := _stored_bytes(model)):
        stored_type = getattr(model.hf_config, "dtype", None) or model.dtype
        return int(stored // getattr(stored_type, "itemsize", 2))
    return _count_unloaded(model)


def weight_bytes(model: Any, bits: int | None, *, keeps_head: bool) -> int:
    """With `bits`, the table of tokens stays as it is, and the output layer may."""
    element = model.dtype.itemsize
    if not keeps_head:  # on a GPU, what we unpack is held as floats
        bits = bits or stored_quantization(model).get("bits")
    if model.quantization:
        if stored := _stored_bytes(model):
            return stored
        bits, keeps_head = _checkpoints_bits(model), True
    if not bits:
        return int(count_parameters(model) * element)
    table = model.get_vocab_size() * model.get_hidden_size()
    is_tied = getattr(model.hf_text_config, "tie_word_embeddings", False)
    is_headless = model.runner_type == "pooling"
    head = element if keeps_head or is_headless else (8 + _SCALE_BITS) / 8
    tables = [head] if is_tied or is_headless else [head, element]
    layers = count_parameters(model) - table * len(tables)
    return int(layers * (bits + _SCALE_BITS) / 8 + table * sum(tables))


def cached_values(model: Any, context: int, batch_tokens: int) -> int:
    """In the KV cache, for one context."""
    text, width = model.hf_text_config, model.get_total_num_kv_heads() * model.get_head_size()
    heard = getattr(model.hf_config, "max_source_positions", 0)  # Whisper caches its audio too
    window = min((getattr(text, "sliding_window", None) or context) + batch_tokens, context)
    reach = {"sliding_attention": window, "linear_attention": 0, "mamba": 0, "conv": 0}
    kinds = getattr(text, "layer_types", None) or [""] * model.get_total_num_hidden_layers()
    tokens = sum(reach.get(kind, context) + heard + _SPARE_TOKENS for kind in kinds)
    return int(tokens * width * (1 if model.use_mla else 2))


def active_values(model: Any) -> int:
    """That a token has alive at once, as it passes a layer."""
    return int(8 * model.get_hidden_size() + 3 * _inner_size(model))


def adapter_values(model: Any, args: Any) -> int:
    """vLLM keeps room for each of `max_loras` at the highest rank."""
    layer = args.max_lora_rank * (10 * model.get_hidden_size() + 3 * _inner_size(model))
    slots = args.max_loras * bool(args.enable_lora)
    return int(slots * layer * model.get_total_num_hidden_layers())


def _count_unloaded(model: Any) -> int:
    with contextlib.suppress(Exception), torch.device("meta"):  # transformers may lack its code
        built = getattr(transformers, model.hf_config.architectures[0])(model.hf_config)
        return int(built.num_parameters())
    hidden, inner = model.get_hidden_size(), _inner_size(model)
    if experts := model.get_num_experts():
        inner = experts * (getattr(model.hf_text_config, "moe_intermediate_size", None) or inner)
    layer = 4 * hidden * hidden + 3 * hidden * inner
    return int(model.get_total_num_hidden_layers() * layer + 2 * model.get_vocab_size() * hidden)


def _inner_size(model: Any) -> int:
    inner = getattr(model.hf_text_config, "intermediate_size", None)
    return inner if isinstance(inner, int) else int(4 * model.get_hidden_size())


def _checkpoints_bits(model: Any) -> int:
    stated = getattr(model.hf_config, "quantization_config", None) or {}
    groups = (each.get("weights") or {} for each in (stated.get("config_groups") or {}).values())
    found = stated.get("bits") or next((each.get("num_bits") for each in groups), None)
    return int(found or _BITS_BY_METHOD.get(stated.get("quant_method", ""), 8))


def _stored_bytes(model: Any) -> int:
    """0 for a download that has yet to begin or to end."""
    if (folder := local_folder(model.model, model.revision)) is None:
        return 0
    files = [file for file in folder.glob("model*.safetensors") if file.exists()]
    parts = [file.stem.rpartition("-of-")[2] for file in files]
    is_whole = all(int(part) == len(files) for part in parts if part.isdecimal())
    return sum(file.stat().st_size for file in files) if is_whole else 0

"""A GGUF file's metadata, as the files that a checkpoint has beside its weights."""

import math
from collections.abc import Mapping
from typing import Any, Final

import numpy as np

from triton_vllm_protocol.values import brief
from triton_vllm_server.config.settings import SettingsError

_FAMILIES: Final = {
    "llama": ("llama", "LlamaForCausalLM"),  # which Mistral's files say too
    "qwen2": ("qwen2", "Qwen2ForCausalLM"),
    "qwen3": ("qwen3", "Qwen3ForCausalLM"),
    "gemma": ("gemma", "GemmaForCausalLM"),
    "gemma2": ("gemma2", "Gemma2ForCausalLM"),
    "gemma3": ("gemma3_text", "Gemma3ForCausalLM"),
    "phi3": ("phi3", "Phi3ForCausalLM"),
    "bert": ("bert", "BertModel"),
}
_KEYS: Final = {
    "context_length": "max_position_embeddings",
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
}
_SAMPLING: Final = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {
    name: name for name in ("top_k", "top_p", "min_p")
}
_ENDINGS: Final = frozenset(
    {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>"}
    | {"<|endoftext|>", "<|end_of_text|>"}
)
"""A file names one token that ends a text, and llama.cpp knows the others by sight."""
_POOLINGS: Final = {1: "mean_tokens", 2: "cls_token", 3: "lasttoken"}
_LARGEST_GEMMAS: Final = {
    "gemma2": 46,
    "gemma3": 62,
}  # by their layers; they scale queries otherwise


def files_of(metadata: Mapping[str, Any], tensors: Mapping[str, Any]) -> dict[str, Any]:
    """By name, each JSON file but the tokenizer's. `tensors` are the reader's."""
    family = metadata["general.architecture"]
    own = {key.removeprefix(f"{family}."): value for key, value in metadata.items()}
    kind = "adapter" if metadata.get("general.type") == "adapter" else family
    if kind not in _FAMILIES or own.get("expert_count"):
        what = "a model with experts" if own.get("expert_count") else f"of the kind {brief(kind)}"
        raise SettingsError(
            f"it is {what}, and GGUF files are served of {', '.join(_FAMILIES)}. Serve the "
            "checkpoint that it was made from, with weight_bits to save memory"
        )
    files = {
        "config.json": _config(family, own, tensors),
        "generation_config.json": _generation(own),
    }
    if pooling := own.get("pooling_type", int(family == "bert")):
        if pooling not in _POOLINGS:
            raise SettingsError("it is a reranker. Serve the checkpoint that it was made from")
        modules = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
        files["modules.json"] = [
            {
                "idx": at,
                "name": str(at),
                "path": path,
                "type": f"sentence_transformers.models.{name}",
            }
            for at, (name, path) in enumerate(modules.items())
        ]
        files["1_Pooling/config.json"] = {f"pooling_mode_{_POOLINGS[pooling]}": True}
    return files


def _config(family: str, own: Mapping[str, Any], tensors: Mapping[str, Any]) -> Any:
    model_type, architecture = _FAMILIES[family]
    config: dict[str, Any] = {"model_type": model_type, "architectures": [architecture]}
    config |= {name: own[key] for key, name in _KEYS.items() if key in own}
    is_float16 = any(each.tensor_type.name == "F16" for each in tensors.values())
    config["dtype"] = "float16" if is_float16 and not family.startswith("gemma") else "bfloat16"
    config["vocab_size"] = int(tensors["token_embd.weight"].shape[1])
    config["tie_word_embeddings"] = "output.weight" not in tensors
    ids = {"bos_token_id": "bos", "eos_token_id": "eos", "pad_token_id": "padding"}
    config |= {name: own.get(f"tokenizer.ggml.{key}_token_id") for name, key in ids.items()}
    if family == "bert":
        return config | {"type_vocab_size": own.get("tokenizer.ggml.token_type_count", 2)}
    width, heads = own["embedding_length"], own["attention.head_count"]
    config["head_dim"] = head = own.get("attention.key_length", width // heads)
    config["num_key_value_heads"] = own.get("attention.head_count_kv", heads)
    config["attention_bias"] = "blk.0.attn_output.bias" in tensors
    config["mlp_bias"] = "blk.0.ffn_up.bias" in tensors
    if (rotated := own.get("rope.dimension_count", head)) != head:
        config["partial_rotary_factor"] = rotated / head
    if 0 < (window := own.get("attention.sliding_window", 0)) < own["context_length"]:
        config["sliding_window"] = window
    elif family in _LARGEST_GEMMAS:
        config["sliding_window"] = own["context_length"]
    if family in _LARGEST_GEMMAS:
        is_largest = own["block_count"] == _LARGEST_GEMMAS[family]
        config["query_pre_attn_scalar"] = width // heads if is_largest else head
    if family == "phi3":
        first = own.get("rope.scaling.original_context_length", own["context_length"])
        config["original_max_position_embeddings"] = first
    return config | {"rope_scaling": _rope_scaling(own, tensors)}


def _rope_scaling(own: Mapping[str, Any], tensors: Mapping[str, Any]) -> dict[str, Any] | None:
    if "rope_factors_long.weight" in tensors:
        factors = {f"{e}_factor": tensors[f"rope_factors_{e}.weight"] for e in ("long", "short")}
        return {"rope_type": "longrope"} | {k: each.data.tolist() for k, each in factors.items()}
    if "rope_freqs.weight" in tensors:
        return _llama_3_scaling(tensors["rope_freqs.weight"].data, own["rope.freq_base"])
    if (kind := own.get("rope.scaling.type", "none")) == "none":
        return None
    scaling = {"rope_type": kind, "factor": own["rope.scaling.factor"]}
    if kind == "yarn":
        scaling["original_max_position_embeddings"] = own["rope.scaling.original_context_length"]
    return scaling


def _llama_3_scaling(divisors: Any, base: float) -> dict[str, Any]:
    """The file has only what its formula gives, and vLLM wants what went in."""
    factor = float(divisors.max())
    turns = base ** -(np.arange(len(divisors)) / len(divisors)) / (2 * math.pi)  # in one position
    for context in (1 << power for power in range(4, 21)):
        kept = np.clip((context * turns - 1) / 3, 0, 1)
        if np.allclose(1 / ((1 - kept) / factor + kept), divisors, rtol=1e-3):
            scaling = {"rope_type": "llama3", "factor": factor, "low_freq_factor": 1.0}
            return scaling | {"high_freq_factor": 4.0, "original_max_position_embeddings": context}
    raise SettingsError("its rope_freqs are not those of Llama 3, so vLLM cannot apply them")


def _generation(own: Mapping[str, Any]) -> Any:
    named = (own.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom"))
    seen = (at for at, token in enumerate(own["tokenizer.ggml.tokens"]) if token in _ENDINGS)
    endings = dict.fromkeys(each for each in (*named, *seen) if each is not None)
    sampling = {name: own.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    given = {name: value for name, value in sampling.items() if value is not None}
    return {"eos_token_id": list(endings) or None} | (given and given | {"do_sample": True})

"""4-bit weights in the layouts of AWQ, GPTQ and compressed-tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Final, NamedTuple

import torch

from triton_vllm_server.engine.checkpoint.quantized.grids import Grid, on_grid

_AWQ_ORDER: Final = (0, 4, 1, 5, 2, 6, 3, 7)  # the place in a word of each of 8 outputs
_GROUP: Final = 32
_PARTS: Final = frozenset(
    {"qweight", "qzeros", "scales", "g_idx"}
    | {"weight_packed", "weight_scale", "weight_zero_point", "weight_shape", "weight_g_idx"}
)


class _Layer(NamedTuple):
    """Each has a row for each output."""

    levels: Any
    scales: Any  # a column for each group
    zeros: Any
    groups: Any  # of each input, if the checkpoint tells


def can_unpack(config: Mapping[str, Any]) -> bool:
    """`config` is a `quantization_config`. What else it may ask for is left to vLLM."""
    match config:
        case {"quant_method": "awq", "bits": 4}:
            return str(config.get("version", "gemm")).lower() == "gemm"
        case {"quant_method": "gptq", "bits": 4}:
            is_plain = config.get("checkpoint_format", "gptq") in ("gptq", "gptq_v2")
            return is_plain and not (config.get("dynamic") or config.get("is_marlin_format"))
        case {"quant_method": "compressed-tensors", "format": "pack-quantized"}:
            more = map(config.get, ("transform_config", "kv_cache_scheme", "sparsity_config"))
            return not any(more) and all(map(_is_weights_only, config["config_groups"].values()))
    return False


def _is_weights_only(scheme: Mapping[str, Any]) -> bool:
    match scheme.get("weights"):
        case {"num_bits": 4, "type": "int", "strategy": "group" | "channel"}:
            return not (scheme.get("input_activations") or scheme.get("output_activations"))
    return False


def unpacked(
    tensors: Iterable[tuple[str, Any]], config: Mapping[str, Any]
) -> Iterator[tuple[str, Any]]:
    """A layer's parts may lie in several files, so the layers come last."""
    layers = defaultdict[str, dict[str, Any]](dict)
    for name, tensor in tensors:
        layer, _, part = name.rpartition(".")
        if part in _PARTS:
            layers[layer][part] = tensor
        else:
            yield name, tensor
    for name in list(layers):
        read = _LAYOUTS[config["quant_method"]](layers.pop(name), config)
        yield f"{name}.weight", _floats(read, config.get("group_size"))


def _floats(layer: _Layer, stated_size: int | None) -> Any:
    inputs, count = layer.levels.shape[1], layer.scales.shape[1]
    size = stated_size if stated_size and inputs % count else -(-inputs // count)
    in_order = torch.arange(inputs) // size
    is_given = layer.groups is not None and layer.groups.min() >= 0
    groups = layer.groups.long() if is_given else in_order
    weight = (layer.levels - layer.zeros[:, groups]) * layer.scales.float()[:, groups]
    if not torch.equal(groups, in_order) or (size % _GROUP and count > 1):
        return on_grid(weight, Grid.BITS_8)
    return on_grid(weight, Grid.SYMMETRIC_4 if (layer.zeros == 8).all() else Grid.AFFINE_4)


def _nibbles(words: Any, order: Iterable[int] = range(8)) -> Any:
    """Along the rows."""
    octets = words.contiguous().view(torch.int8)
    levels = torch.stack([octets & 15, octets >> 4 & 15], -1)
    return levels.view(len(words), -1, 8)[..., list(order)].flatten(1)


def _awq(parts: dict[str, Any], _: Mapping[str, Any]) -> _Layer:
    levels, zeros = (_nibbles(parts[name], _AWQ_ORDER).T for name in ("qweight", "qzeros"))
    return _Layer(levels.contiguous(), parts["scales"].T, zeros, None)


def _gptq(parts: dict[str, Any], config: Mapping[str, Any]) -> _Layer:
    lowered = int(config.get("checkpoint_format") != "gptq_v2")
    zeros = (_nibbles(parts["qzeros"]).T + lowered) & 15
    return _Layer(_nibbles(parts["qweight"].T), parts["scales"].T, zeros, parts.get("g_idx"))


def _compressed(parts: dict[str, Any], _: Mapping[str, Any]) -> _Layer:
    (outputs, inputs), scales = parts["weight_shape"].tolist(), parts["weight_scale"]
    zeros = torch.full(scales.shape, 8, dtype=torch.int8)
    if "weight_zero_point" in parts:
        zeros = _nibbles(parts["weight_zero_point"].T).T[:outputs]
    levels = _nibbles(parts["weight_packed"])[:, :inputs]
    return _Layer(levels, scales, zeros, parts.get("weight_g_idx"))


_LAYOUTS: Final[dict[str, Callable[[dict[str, Any], Mapping[str, Any]], _Layer]]] = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed,
}

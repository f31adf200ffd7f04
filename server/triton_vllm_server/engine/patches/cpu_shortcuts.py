"""Lets the most common layers call their kernels directly. Runs in the engine's process.

Uncompiled, each layer finds its kernel anew in every step, through wrappers that serve every
device and the compiler. In a small model that takes as long as the arithmetic. A shortcut settles
those choices once. Only exact classes get one, since a subclass may compute something else.
It fits vLLM 0.32 alone, and with another release the log says that it is off.
"""

import logging
from collections.abc import Callable, Mapping
from typing import Any, Final

import torch
import vllm
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl

_log = logging.getLogger(__name__)

Forward = Callable[..., Any]
Shortcuts = Mapping[type, Callable[[Any], Forward | None]]

_RELEASES: Final = ("0.32.",)
"""Whose kernels these calls fit. With another release, the layers stay as they are."""
_VECTOR: Final = 16  # the kernels take rows of whole vectors


def knows_kernels() -> bool:
    return bool(vllm.__version__.startswith(_RELEASES))


def install_shortcuts(model: Any, shortcuts: Shortcuts) -> None:
    """Call once the KV cache is bound."""
    if not knows_kernels():
        _log.warning("vLLM %s runs its layers more slowly than 0.32 would", vllm.__version__)
        return
    for layer in model.modules():
        make = shortcuts.get(type(layer))
        if make and (forward := make(layer)):
            layer.forward = forward
            if not (layer._forward_hooks or layer._forward_pre_hooks):
                layer._compiled_call_impl = forward  # what PyTorch calls first
        vars(layer).update(layer._modules)  # or each is found by a slow `__getattr__`


def is_plain_linear(layer: Any) -> bool:
    return (
        SHORTCUTS.get(type(layer)) is _linear
        and type(layer.quant_method) is linear.UnquantizedLinearMethod
        and layer.tp_size == 1
        and layer.return_bias
        and not layer.skip_bias_add
    )


def kernel(name: str) -> Forward:
    return getattr(torch.ops._C, name).default._op  # type: ignore[no-any-return]


def _linear(layer: Any) -> Forward | None:
    if not is_plain_linear(layer):
        return None
    multiply, weight, bias = layer.cpu_linear, layer.weight, layer.bias
    return lambda input_: (multiply(input_, weight, bias), None)


def _rms_norm(layer: Any) -> Forward | None:
    if layer.variance_size_override or not layer.has_weight or layer.hidden_size % _VECTOR:
        return None
    as_vllm, add_and_normalize = layer.forward, kernel("fused_add_rms_norm")
    weight, epsilon = layer.weight.data, layer.variance_epsilon

    def forward(x: Any, residual: Any = None) -> Any:
        if residual is None or not (
            x.is_contiguous()
            and residual.is_contiguous()
            and x.dtype is residual.dtype is weight.dtype
        ):
            return as_vllm(x, residual)
        add_and_normalize(x, residual, weight, epsilon)  # in place, as on a GPU
        return x, residual

    return forward


def _silu_and_mul(_: Any) -> Forward:
    silu = torch._C._nn.silu

    def forward(x: Any) -> Any:
        gate, up = x.unsafe_chunk(2, -1)
        return silu(gate).mul_(up)

    return forward


def _rotary_embedding(layer: Any) -> Forward:
    as_vllm, rotate = layer.forward, kernel("rotary_embedding")
    table, head_size, is_neox = layer.cos_sin_cache, layer.head_size, layer.is_neox_style

    def forward(positions: Any, query: Any, key: Any = None) -> Any:
        if query.dtype is not table.dtype:
            return as_vllm(positions, query, key)
        rotate(positions, query, key, head_size, table, is_neox)
        return query, key

    return forward


def _attention(layer: Any) -> Forward | None:
    impl = layer.impl
    if (
        type(impl) is not CPUAttentionBackendImpl
        or impl.attn_type != "decoder"
        or impl.kv_cache_dtype != "auto"
        or impl.sinks is not None
        or layer.kv_sharing_target_layer_name
        or layer.head_size != layer.head_size_v
    ):
        return None
    as_vllm, name, isa = layer.forward, layer.layer_name, layer.isa
    store, attend = kernel("cpu_attn_reshape_and_cache"), kernel("cpu_attention_with_kv_cache")
    blocks, kv_heads, block_size, _ = layer.kv_cache.shape
    keys, values = layer.kv_cache.view(blocks, kv_heads, 2 * block_size, -1).chunk(2, dim=2)
    heads, size = layer.num_heads, layer.head_size
    scale, slopes = impl.scale, impl.alibi_slopes
    window, cap = impl.sliding_window, impl.logits_soft_cap

    def forward(query: Any, key: Any, value: Any, *more: Any, **named: Any) -> Any:
        context = get_forward_context()
        batch = context.attn_metadata.get(name) if type(context.attn_metadata) is dict else None
        rows = query.shape[0]
        if more or named or batch is None or batch.num_actual_tokens != rows or key is None:
            return as_vllm(query, key, value, *more, **named)
        key, value = key.view(rows, kv_heads, size), value.view(rows, kv_heads, size)
        store(key, value, keys, values, context.slot_mapping[name], isa)
        output = query.new_empty(rows, heads, size)
        attend(
            *(query.view(rows, heads, size), keys, values, output),
            *(batch.query_start_loc, batch.seq_lens, scale, batch.causal, slopes, window),
            *(batch.block_table, cap, batch.scheduler_metadata, None, batch.dynamic_causal),
        )
        return output.view(rows, -1)

    return forward


SHORTCUTS: Final[Shortcuts] = {
    linear.ColumnParallelLinear: _linear,
    linear.MergedColumnParallelLinear: _linear,
    linear.QKVParallelLinear: _linear,
    linear.RowParallelLinear: _linear,
    RMSNorm: _rms_norm,
    SiluAndMul: _silu_and_mul,
    RotaryEmbedding: _rotary_embedding,
    Attention: _attention,
}

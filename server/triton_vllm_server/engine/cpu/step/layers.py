"""What each of vLLM's layers does, in our operations."""

import functools
from typing import Any, Final, NamedTuple

import torch
from vllm.model_executor.layers import activation, layernorm, linear
from vllm.model_executor.layers.attention import Attention, MMEncoderAttention
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.phi3_long_rope_scaled_rope import (
    Phi3LongRoPEScaledRotaryEmbedding,
)
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from triton_vllm_server.engine.cpu.kernels import elementwise as kinds
from triton_vllm_server.engine.cpu.kernels import program
from triton_vllm_server.engine.cpu.kernels.attention import attention
from triton_vllm_server.engine.cpu.kernels.cache import remember
from triton_vllm_server.engine.cpu.kernels.elementwise import elementwise
from triton_vllm_server.engine.cpu.kernels.formats import GROUP
from triton_vllm_server.engine.cpu.kernels.lookup import lookup
from triton_vllm_server.engine.cpu.kernels.norm import norm
from triton_vllm_server.engine.cpu.kernels.rotary import rotary
from triton_vllm_server.engine.cpu.step.tracing import ROWS, NotPlanned, Trace, Value
from triton_vllm_server.engine.cpu.step.weights import as_floats, is_unquantized

PROBES: Final = {
    program.ZERO: (0, 0, 0),
    program.SEGMENT: (0, 1, 1),
    program.POSITION: (0, 1, 2),
    program.TOKEN: (7, 4, 9),
}
"""A model gets real tensors of these. So an index shows which it was made from, and how."""


class Expansion(NamedTuple):
    """A linear layer and its activation."""

    layer: Any
    kind: int
    gates: bool


def recorder_of(layer: Any) -> Any:
    """By the code that it runs, since a subclass may compute something else."""
    if (kind := type(layer)).__name__ == "WhisperPositionalEmbedding":  # slow to import
        return _embedding
    return _RECORDERS.get(getattr(kind, "forward_native", kind.forward))


def _require(is_met: object, otherwise: str) -> None:
    if not is_met:
        raise NotPlanned(otherwise)


def _linear(_: Trace, layer: Any, input_: Value) -> Any:
    _require(is_unquantized(layer), "its quantization")
    _require(not getattr(layer, "skip_bias_add", False), "a bias added later")
    _require(input_.ndim == 2, "a product within heads")
    if isinstance(wide := input_.made_by(), Expansion):
        [x] = input_.node.inputs[0].node.inputs
        out = x.then(lambda plan, out, x: plan.mlp(wide, layer, x, out), width=len(layer.weight))
    else:
        out = input_.then(lambda plan, out, x: plan.product(layer, x, out), width=len(layer.weight))
        out.node.made_by = layer
    return (out, None) if getattr(layer, "return_bias", False) else out


def _logits(trace: Trace, layer: Any, lm_head: Any, hidden: Value, bias: Any = None) -> Any:
    _require(is_unquantized(lm_head) and not layer.logits_as_input, "its quantization")
    trace.layers.append(lm_head)
    out = hidden.then(
        lambda plan, out, x: plan.output_layer(layer, lm_head, bias, x, out),
        width=len(lm_head.weight),
    )
    out = out.split(layer.org_vocab_size, -1)[0]
    if cap := layer.soft_cap:
        out = out.then(lambda _, out, x: [elementwise(x, out, kinds.SOFT_CAP, scale=cap)])
    return out if layer.scale == 1 else out * float(layer.scale)


def _embedding(trace: Trace, layer: Any, indices: Any) -> Value:
    _require(is_unquantized(layer), "its quantization")
    offsets = {field: indices - torch.tensor(probe) for field, probe in PROBES.items()}
    fields = [field for field, each in offsets.items() if len(each.unique()) == 1]
    _require(fields, "indices of its own")
    field, offset = fields[0], int(offsets[fields[0]][0])
    return trace.add(
        (ROWS, layer.weight.shape[1]),
        lambda plan, out: [
            lookup(plan.weights.table(layer.weight), field, offset, out, plan.site(layer))
        ],
    )


def _rms_norm(_: Trace, layer: Any, x: Value, residual: Any = None, *, plus: int = 0) -> Any:
    _require(not getattr(layer, "variance_size_override", None), "a variance of part of a row")
    x = x if residual is None else x + residual

    def build(_: Any, out: Any, x: Any) -> Any:
        weight = as_floats(layer.weight) + plus
        return [norm(x, weight, None, layer.variance_epsilon, out, centres=False)]

    return x.then(build) if residual is None else (x.then(build), x)


def _layer_norm(_: Trace, layer: Any, x: Value) -> Value:
    _require(layer.weight is not None and layer.weight.ndim == 1, "a norm without weights")

    def build(_: Any, out: Any, x: Any) -> Any:
        return [
            norm(x, as_floats(layer.weight), as_floats(layer.bias), layer.eps, out, centres=True)
        ]

    return x.then(build)


def _activation(kind: int, _: Trace, layer: Any, x: Value, *, gates: bool = False) -> Value:
    is_approximate = kind == kinds.GELU and getattr(layer, "approximate", None) == "tanh"
    kind = kinds.GELU_TANH if is_approximate else kind
    first, *second = x.chunk(2, -1) if gates else [x]
    out: Value = first.then(lambda _, out, x, y=None: [elementwise(x, out, kind, times=y)], *second)
    if isinstance(x.made_by(), torch.nn.Module) and out.width % GROUP == 0:
        out.node.made_by = Expansion(x.made_by(), kind, gates)
    return out


def _rotary(_: Trace, layer: Any, positions: Any, query: Value, key: Value) -> tuple[Value, Value]:
    _require(tuple(positions.tolist()) == PROBES[program.POSITION], "positions of its own")

    def build(plan: Any, out: Any, x: Any) -> Any:
        if isinstance(layer, RotaryEmbedding):
            angles, halves = plan.angles(layer.cos_sin_cache, 0), layer.is_neox_style
        else:
            first = layer.original_max_position_embeddings * layer.use_long_rope
            angles, halves = plan.angles(layer.long_short_cos_sin_cache, first), True
        return [rotary(x, layer.head_size, angles, out, halves=halves)]

    return query.then(build), key.then(build)


def _attention(_: Trace, layer: Any, query: Value, key: Value, value: Value) -> Value:
    impl, kind = layer.impl, type(layer).__name__
    _require(kind in ("Attention", "EncoderOnlyAttention", "CrossAttention"), "a mask of its own")
    _require(impl.alibi_slopes is None and impl.sinks is None, "ALiBi or sinks")
    _require(not layer.kv_sharing_target_layer_name, "another layer's cache")
    _require(layer.head_size == layer.head_size_v, "values of another size than its keys")
    options = {
        "scale": impl.scale,
        "cap": impl.logits_soft_cap,
        "window": layer.sliding_window or 0,
    }
    options |= {"is_causal": layer.attn_type == "decoder", "crosses": kind == "CrossAttention"}
    return _attend(layer, query, key, value, options)


def _tower_attention(_: Trace, layer: Any, query: Value, key: Value, value: Value) -> Value:
    return _attend(layer, query, key, value, {"scale": layer.scale, "is_causal": False})


def _attend(layer: Any, query: Value, key: Value, value: Value, options: dict[str, Any]) -> Value:
    key.then(
        lambda plan, _, key, value: [remember(key, value, plan.cache(layer)[1])], value, width=0
    )

    def build(plan: Any, out: Any, x: Any) -> Any:
        heads, cache = plan.cache(layer)
        return [attention(x, heads, cache, out, **options)]

    return query.then(build, width=query.width)


_RECORDERS: Final = {
    torch.nn.Linear.forward: _linear,
    linear.ReplicatedLinear.forward: _linear,
    linear.ColumnParallelLinear.forward: _linear,
    linear.RowParallelLinear.forward: _linear,
    LogitsProcessor.forward: _logits,
    torch.nn.Embedding.forward: _embedding,
    getattr(VocabParallelEmbedding, "forward_native", VocabParallelEmbedding.forward): _embedding,
    layernorm.RMSNorm.forward_native: _rms_norm,
    layernorm.GemmaRMSNorm.forward_native: functools.partial(_rms_norm, plus=1),
    torch.nn.LayerNorm.forward: _layer_norm,
    activation.SiluAndMul.forward_native: functools.partial(_activation, kinds.SILU, gates=True),
    activation.GeluAndMul.forward_native: functools.partial(_activation, kinds.GELU, gates=True),
    activation.NewGELU.forward_native: functools.partial(_activation, kinds.GELU_TANH),
    activation.GELU.forward_native: functools.partial(_activation, kinds.GELU),
    torch.nn.GELU.forward: functools.partial(_activation, kinds.GELU),
    torch.nn.SiLU.forward: functools.partial(_activation, kinds.SILU),
    torch.nn.ReLU.forward: functools.partial(_activation, kinds.RELU),
    RotaryEmbedding.forward_native: _rotary,
    Phi3LongRoPEScaledRotaryEmbedding.forward: _rotary,
    Attention.forward: _attention,
    MMEncoderAttention.forward_native: _tower_attention,
}

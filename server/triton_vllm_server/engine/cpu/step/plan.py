"""Gives a model's traces their weights, buffers and KV cache, which makes them programs."""

import functools
from collections import defaultdict
from typing import Any, Final, NamedTuple

import numpy as np
import vllm

from triton_vllm_server.config.kernel_cache import kernel_folder
from triton_vllm_server.engine.cpu.kernels import amx
from triton_vllm_server.engine.cpu.kernels.cache import Heads, cache_of
from triton_vllm_server.engine.cpu.kernels.elementwise import elementwise
from triton_vllm_server.engine.cpu.kernels.expansion import expansion
from triton_vllm_server.engine.cpu.kernels.formats import FLOAT32, FORMATS
from triton_vllm_server.engine.cpu.kernels.matrices import Matrix
from triton_vllm_server.engine.cpu.kernels.memory import LINE, Record, address_of, reserve, round_up
from triton_vllm_server.engine.cpu.kernels.operand import convert, operand_stride
from triton_vllm_server.engine.cpu.kernels.processor import HAS_AMX, HAS_VNNI, PANEL
from triton_vllm_server.engine.cpu.kernels.product import NO_SITE, product, reduce_rank
from triton_vllm_server.engine.cpu.kernels.program import (
    ENCODER_BLOCK,
    PASS_ROWS,
    Program,
    Rows,
    encoder_blocks,
)
from triton_vllm_server.engine.cpu.step.layers import Expansion
from triton_vllm_server.engine.cpu.step.traces import Traces
from triton_vllm_server.engine.cpu.step.tracing import Node, Trace, Value
from triton_vllm_server.engine.cpu.step.weights import Weights, as_floats
from triton_vllm_server.engine.scheduling.drafts import MOST_DRAFT_ROWS

_FUSED_PARTS: Final = 4  # of a layer, each of which may have an adapter's full rank


class Site(NamedTuple):
    """A layer that an adapter may change. `matrix` is None for a table."""

    name: str
    matrix: Matrix | None


class Plan:
    """`body` takes tokens to `hidden`, and `head` takes the rows in `picked` to `logits`."""

    def __init__(self, traces: Traces, weights: Weights, config: Any, cache_config: Any) -> None:
        self.weights, self.sites, self.encoder_layers = weights, list[Site](), traces.encoder_layers
        self._traces, self._lora = traces, config.lora_config
        self._context = config.model_config.max_model_len
        heard = config.model_config.hf_config.max_source_positions if traces.encoder else 0
        self._longest = self._context if traces.is_encoder else heard  # of what cannot be cut
        self.head_rows = config.scheduler_config.max_num_seqs + MOST_DRAFT_ROWS
        self._capacity = max(PASS_ROWS, self._longest, self.head_rows) + amx.ROWS
        self._angles: dict[tuple[int, int], Any] = {}
        self._buffers: dict[int, Any] = {}
        self._operands = functools.cache(self._reserve)  # by their stride
        self._expanded = functools.cache(self._reserve)
        self._low_ranks = functools.cache(self._reserve)
        self._encoder_caches = functools.cache(self._encoder_cache)
        self._lay_out_cache(cache_config)

        if traces.head:  # first, so that a table can share its matrix
            operations, places = self._lower(traces.head)
            self.head = Program(weights.team, operations, self.head_rows)
            self.logit_rows = _view(places, traces.head.result)
            self.picked = self._array(places[traces.head.nodes[0]])
            self.logits = self._array(self.logit_rows)
        rows = config.scheduler_config.max_num_batched_tokens
        self.body, self.hidden = self._keeping(traces.body, rows, self._context * traces.is_encoder)
        self.crossing = traces.crossing and Program(weights.team, self._lower(traces.crossing)[0])
        if traces.encoder:
            self.encoder, self.encoded = self._keeping(traces.encoder, heard, heard)

    def product(self, layer: Any, x: Rows, out: Rows) -> list[Record]:
        return self._product(layer, self.weights.matrix(layer.weight), layer.bias, x, out)

    def mlp(self, wide: Expansion, layer: Any, x: Rows, out: Rows) -> list[Record]:
        *before, first = self.product(wide.layer, x, Rows(0, 0, 0))
        matrix = self.weights.matrix(layer.weight)
        stride = operand_stride(matrix.inputs, matrix.operand)
        operand = Rows(self._expanded(stride), stride, matrix.inputs)
        expand = expansion(first, wide.kind, operand, matrix.operand, gates=wide.gates)
        return [*before, expand, *self._multiply(layer, matrix, layer.bias, operand, out)]

    def output_layer(self, layer: Any, table: Any, bias: Any, x: Rows, out: Rows) -> list[Record]:
        return self._product(layer, self.weights.matrix(table.weight, is_head=True), bias, x, out)

    def site(self, layer: Any, matrix: Matrix | None = None) -> int:
        if not self._lora:
            return NO_SITE
        self.sites.append(Site(self._traces.names[layer], matrix))
        return len(self.sites) - 1

    def angles(self, table: Any, first: int) -> Any:
        if (key := (table.data_ptr(), first)) not in self._angles:
            self._angles[key] = as_floats(table[first : first + self._context])
        return self._angles[key]

    def cache(self, layer: Any) -> tuple[Heads, Record]:
        heads = self._heads(layer)
        return heads, self._caches.get(layer) or self._encoder_caches(heads)

    def _heads(self, layer: Any) -> Heads:
        return Heads(layer.num_kv_heads, layer.head_size, self.weights.float_format)

    def _encoder_cache(self, heads: Heads) -> Record:
        """It lasts for one layer, so they all use the same."""
        shape = (encoder_blocks(self._longest), heads.block_bytes(ENCODER_BLOCK))
        return cache_of(heads, reserve(shape, np.uint8, huge=True), ENCODER_BLOCK)

    def _lay_out_cache(self, config: Any) -> None:
        """A block serves one group of layers at a time."""
        by_name = {each.layer_name: each for each in self._traces.cached}
        groups, places, stride = config.kv_cache_groups, [], 0
        for number, group in enumerate(groups):
            start, tokens = 0, group.kv_cache_spec.block_size
            for layer in map(by_name.__getitem__, group.layer_names):
                places.append((layer, start, tokens, number))
                start += self._heads(layer).block_bytes(tokens)
            stride = max(stride, start)
        self.block_tokens = places[0][2] if places else 0  # in the first group
        self.blocks = blocks = reserve((config.num_blocks, stride), np.uint8, huge=True)
        kernels = (kernel_folder().name, PANEL, HAS_AMX, HAS_VNNI, self.weights.float_format)
        order = [(layer.layer_name, *rest) for layer, *rest in places]
        self.cache_layout = repr((kernels, order, stride, self._context, vllm.__version__))
        self._caches = {
            layer: cache_of(self._heads(layer), blocks[:, start:], tokens, number, len(groups))
            for layer, start, tokens, number in places
        }

    def _product(self, layer: Any, matrix: Matrix, bias: Any, x: Rows, out: Rows) -> list[Record]:
        stride = operand_stride(x.width, matrix.operand)
        operand = Rows(self._operands(stride), stride, x.width)
        multiply = self._multiply(layer, matrix, bias, operand, out)
        return [convert(x, operand, matrix.operand), *multiply]

    def _multiply(
        self, layer: Any, matrix: Matrix, bias: Any, operand: Rows, out: Rows
    ) -> list[Record]:
        operations, low = [], None
        if (site := self.site(layer, matrix)) != NO_SITE:
            stride = operand_stride(rank := _FUSED_PARTS * self._lora.max_lora_rank, FLOAT32)
            low = Rows(self._low_ranks(stride), stride, rank)
            format = FORMATS[self.weights.float_format].operand
            operations.append(reduce_rank(operand, site, low, format))
        return [*operations, product(operand, matrix, as_floats(bias), out, site, low)]

    def _keeping(self, trace: Trace, rows: int, longest: int) -> tuple[Program, Any]:
        """With the array in which it leaves the result of all its passes."""
        operations, places = self._lower(trace)
        result = _view(places, trace.result)
        kept = reserve((rows, result.width), np.float32, huge=True)
        out = Rows(address_of(kept), kept.strides[0], result.width)
        operations.append(elementwise(result, out, keeps=True))
        return Program(self.weights.team, operations, longest=longest), kept

    def _lower(self, trace: Trace) -> tuple[list[Record], dict[Node, Rows]]:
        """A buffer is used again once its value has had its last reader."""
        nodes = trace.needed()
        last_reader = {value.node: node for node in nodes for value in node.inputs}
        last_reader.pop(trace.result.node if trace.result else Node(0), None)
        free, places = defaultdict[int, list[int]](list), dict[Node, Rows]()
        operations: list[Record] = []
        for node in nodes:
            stride = 4 * round_up(node.width, PANEL) | LINE  # see `operand_stride`
            address = free[stride].pop() if free[stride] else self._reserve(stride)
            places[node] = Rows(address, stride, node.width)
            if node.build:
                inputs = (_view(places, each) for each in node.inputs)
                operations += node.build(self, places[node], *inputs)
            for read in dict.fromkeys(each.node for each in node.inputs):
                if last_reader.get(read) is node:
                    free[places[read].stride].append(places[read].address)
        return operations, places

    def _reserve(self, stride: int) -> int:
        buffer = reserve((self._capacity, stride // 4), np.float32, huge=True)
        self._buffers[address_of(buffer)] = buffer
        return address_of(buffer)

    def _array(self, rows: Rows) -> Any:
        return self._buffers[rows.address][:, : rows.width]


def _view(places: dict[Node, Rows], value: Value) -> Rows:
    return places[value.node].columns(value.start, value.width)

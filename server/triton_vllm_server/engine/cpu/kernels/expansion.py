"""A product, its activation and gate, and their conversion for the product that follows.

These are a layer's widest rows. Here they never leave the cache of the core that made them.
"""

from typing import Final

from triton_vllm_server.engine.cpu.kernels.compiling import Kernel
from triton_vllm_server.engine.cpu.kernels.elementwise import activated
from triton_vllm_server.engine.cpu.kernels.formats import GROUP, INT8, LINE_BYTES
from triton_vllm_server.engine.cpu.kernels.memory import Record
from triton_vllm_server.engine.cpu.kernels.operand import BYTES_A_GROUP, convert_row, quantize_group
from triton_vllm_server.engine.cpu.kernels.processor import LANES, PANEL
from triton_vllm_server.engine.cpu.kernels.product import multiply_panel
from triton_vllm_server.engine.cpu.kernels.program import Rows, operation_layout, rows_as
from triton_vllm_server.engine.cpu.kernels.vectors import load, store

_EXPANSION: Final = operation_layout("product kind gates out out_stride format group_bytes")
_at: Final = _EXPANSION.at
_PANELS: Final = GROUP // PANEL
_BYTES: Final = 4 * GROUP


def expansion(product: Record, kind: int, out: Rows, format: int, *, gates: bool) -> Record:
    """If it `gates`, the first half of the product is activated, and multiplies the second."""
    assert out.width % GROUP == 0
    fields = {"kind": kind, "gates": gates, "format": format, "group_bytes": BYTES_A_GROUP[format]}
    fields |= {"height": int(product.fields["height"]), "width": out.width // GROUP}
    return _EXPANSION(function=_expand, product=product, **fields, **rows_as("out", out))


@Kernel
def _expand(address: int, batch: int, first: int, last: int, group: int, scratch: int) -> None:
    op = _at(address)
    kind, gates, half = op.kind, op.gates, op.width * _PANELS
    stride = _BYTES * (1 + gates)
    for place in range(_PANELS):
        panel, sums = group * _PANELS + place, scratch + place * LINE_BYTES
        multiply_panel(op.product, batch, first, last, panel, sums, stride)
        if gates:
            multiply_panel(op.product, batch, first, last, half + panel, sums + _BYTES, stride)
    for sums in range(scratch, scratch + (last - first) * stride, stride):
        for at in range(sums, sums + _BYTES, 4 * LANES):
            value = activated(load(at), kind, 1.0)
            store(at, value * load(at + _BYTES) if gates else value)
    for row in range(first, last):
        sums = scratch + (row - first) * stride
        out = op.out + row * op.out_stride + group * op.group_bytes
        if op.format == INT8:
            quantize_group(sums, GROUP, out)
        else:
            convert_row(sums, GROUP, out, op.format)

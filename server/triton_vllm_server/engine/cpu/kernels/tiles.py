"""The one inner loop: some rows times one panel, with all the sums held in registers."""

from collections.abc import Callable
from typing import Any, Final

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin

from triton_vllm_server.engine.cpu.kernels import amx, formats, processor
from triton_vllm_server.engine.cpu.kernels.compiling import Kernel, declare
from triton_vllm_server.engine.cpu.kernels.formats import FORMATS, GROUP, LINE_BYTES
from triton_vllm_server.engine.cpu.kernels.memory import (
    I8,
    I16,
    I32,
    I64,
    LINE,
    caller,
    emit_call,
    pointer_to,
)
from triton_vllm_server.engine.cpu.kernels.processor import LANES
from triton_vllm_server.engine.cpu.kernels.vectors import FLOATS, HALVES, INTS, emit_spread, fma

_BITS: Final = 32 * LANES
_FLOAT: Final = ir.FloatType()
_OCTETS, _SHORTS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES)
# AMD's can fetch weights past the last cache, where Python's code and data then survive a step.
# Intel's would pass their second cache too, and lose a panel before its turn.
_LOCALITY: Final = I32(0 if processor.IS_AMD else 2)


class _BFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


_BFLOATS: Final = ir.VectorType(_BFloat(), 2 * LANES)
Sums = list[list[Any]]
"""Two vectors for each row."""


class _Unit:
    """Emits the arithmetic for one unit of a format. `rows` and `panel` are where it begins."""

    def __init__(self, builder: Any, rows: list[Any], panel: Any) -> None:
        self._builder, self._rows, self._panel = builder, rows, panel

    def float32(self, sums: Sums) -> Sums:
        return self._add(sums, self._line(FLOATS, 0), _FLOAT, 0, self._fma)

    def float16(self, sums: Sums) -> Sums:
        for place in range(2):
            widened = self._halves(place * LINE_BYTES // 2)
            sums = self._add(sums, widened, _FLOAT, 4 * place, self._fma)
        return sums

    def widened_bfloat16(self, sums: Sums) -> Sums:
        builder, line = self._builder, self._line(INTS, 0)
        for place, (select, by) in enumerate([(builder.shl, 16), (builder.and_, -1 << 16)]):
            widened = [builder.bitcast(select(each, INTS(by)), FLOATS) for each in line]
            sums = self._add(sums, widened, _FLOAT, 4 * place, self._fma)
        return sums

    def bfloat16(self, sums: Sums) -> Sums:
        def dot(total: Any, *pairs: Any) -> Any:
            factors = (self._builder.bitcast(each, _BFLOATS) for each in pairs)
            name = "llvm.x86.avx512bf16.dpbf16ps.512"
            return emit_call(self._builder, name, FLOATS, total, *factors)

        return self._add(sums, self._line(INTS, 0), I32, 0, dot)

    def int8(self, sums: Sums) -> Sums:
        return self._group(sums, lambda at: self._line(INTS, formats.SCALE_BYTES + at * LINE_BYTES))

    def affine_int4(self, sums: Sums) -> Sums:
        return self.int4(sums, self._halves(formats.INT4_UNIT_BYTES))

    def int4(self, sums: Sums, zeros: list[Any] | None = None) -> Sums:
        """Without VNNI, the nibbles stay small, so that a whole group adds up in 16 bits."""
        builder, is_narrow = self._builder, not processor.HAS_VNNI
        move, mask = (builder.lshr, 0x0F0F0F0F) if is_narrow else (builder.shl, ~0x0F0F0F0F)

        def line(at: int) -> list[Any]:
            packed = self._line(INTS, formats.SCALE_BYTES + at // 2 * LINE_BYTES)
            moved = [move(each, INTS(4)) for each in packed] if at % 2 == is_narrow else packed
            return [builder.and_(each, INTS(mask)) for each in moved]

        return self._group(sums, line, zeros, is_narrow)

    def _group(
        self, sums: Sums, line: Callable[[int], Any], zeros: Any = None, is_narrow: bool = False
    ) -> Sums:
        builder = self._builder
        offsets = [INTS(0) if zeros else self._spread(I32, row, GROUP + 4) for row in self._rows]
        wholes = [[_SHORTS(0) if is_narrow else each] * 2 for each in offsets]
        for at in range(GROUP // 4):
            dot = self._dot_pairs if is_narrow else self._dot_bytes
            wholes = self._add(wholes, line(at), I32, 4 * at, dot)
        if is_narrow:
            pairs = zip(offsets, wholes, strict=True)
            wholes = [[self._add_pairs(offset, e, 16) for e in pair] for offset, pair in pairs]
        scales, results = self._halves(0), []
        for row, pair, totals in zip(self._rows, wholes, sums, strict=True):
            scale, dots = (
                self._spread(_FLOAT, row, GROUP),
                [builder.sitofp(e, FLOATS) for e in pair],
            )
            if zeros:
                offset = builder.sitofp(self._spread(I32, row, GROUP + 4), FLOATS)
                dots = [self._fma(dots[h], zeros[h], offset) for h in range(2)]
            parts = map(builder.fmul, dots, scales)
            results.append([self._fma(t, p, scale) for t, p in zip(totals, parts, strict=True)])
        return results

    def _halves(self, offset: int) -> list[Any]:
        return [self._builder.fpext(each, FLOATS) for each in self._line(HALVES, offset, 2 * LANES)]

    def _dot_bytes(self, total: Any, unsigned: Any, signed: Any) -> Any:
        builder = self._builder
        if processor.HAS_VNNI:
            name = f"llvm.x86.avx512.vpdpbusd.{_BITS}"
            return emit_call(builder, name, INTS, total, unsigned, signed)
        return self._add_pairs(total, self._dot_pairs(_SHORTS(0), unsigned, signed), 1)

    def _dot_pairs(self, total: Any, unsigned: Any, signed: Any) -> Any:
        name = "avx512.pmaddubs.w.512" if processor.HAS_AVX512 else "avx2.pmadd.ub.sw"
        octets = (self._builder.bitcast(each, _OCTETS) for each in (unsigned, signed))
        pairs = emit_call(self._builder, f"llvm.x86.{name}", _SHORTS, *octets)
        return self._builder.add(total, pairs)

    def _add_pairs(self, total: Any, pairs: Any, factor: int) -> Any:
        name = "avx512.pmaddw.d.512" if processor.HAS_AVX512 else "avx2.pmadd.wd"
        wholes = emit_call(self._builder, f"llvm.x86.{name}", INTS, pairs, _SHORTS(factor))
        return self._builder.add(total, wholes)

    def _fma(self, total: Any, a: Any, b: Any) -> Any:
        return fma(self._builder, a, b, total)

    def _add(self, sums: Sums, line: list[Any], kind: Any, offset: int, combine: Any) -> Sums:
        results = []
        for row, totals in zip(self._rows, sums, strict=True):
            value = self._spread(kind, row, offset)
            results.append([combine(totals[half], line[half], value) for half in range(2)])
        return results

    def _line(self, kind: Any, offset: int, size: int = 4 * LANES) -> list[Any]:
        places = (pointer_to(self._builder, kind, self._panel, offset + h * size) for h in range(2))
        return [self._builder.load(place, align=2) for place in places]

    def _spread(self, kind: Any, row: Any, offset: int) -> Any:
        place = pointer_to(self._builder, kind, row, offset)
        return emit_spread(self._builder, self._builder.load(place, align=4))


_FLOAT_ROWS: Final = 12 if processor.HAS_AVX512 else 6  # as many as leave registers for a line
_BYTE_ROWS: Final = 6 if processor.HAS_AVX512 else 3 if processor.HAS_VNNI else 4
_UNITS: Final = {  # with the most rows, and the bytes of each that a unit takes
    formats.FLOAT32: (_Unit.float32, _FLOAT_ROWS, 4),
    formats.FLOAT16: (_Unit.float16, _FLOAT_ROWS, 8),
    formats.WIDENED_BFLOAT16: (_Unit.widened_bfloat16, _FLOAT_ROWS, 8),
    formats.BFLOAT16: (_Unit.bfloat16, amx.ROWS if processor.HAS_AMX else _FLOAT_ROWS, 4),
    formats.INT8: (_Unit.int8, _BYTE_ROWS, formats.GROUP_BYTES),
    formats.INT4: (_Unit.int4, _BYTE_ROWS, formats.GROUP_BYTES),
    formats.AFFINE_INT4: (_Unit.affine_int4, _BYTE_ROWS, formats.GROUP_BYTES),
}


def _emit_tile(builder: Any, format: int, *values: Any) -> None:
    count, x, x_stride, panel, units, out, out_stride, base, base_stride, ahead, pace = values
    emit_unit, most_rows, row_bytes = _UNITS[format]
    unit_bytes = FORMATS[format].unit_bytes

    def moved(address: Any, steps: Any, size: Any) -> Any:
        steps, size = (I64(each) if isinstance(each, int) else each for each in (steps, size))
        return builder.add(address, builder.mul(steps, size))

    def prefetch(unit: Any) -> None:
        lines = -(-unit_bytes // LINE)
        soon = moved(ahead, unit, builder.mul(pace, I64(lines)))
        for line in range(lines):
            place = pointer_to(builder, I8, moved(soon, line, pace))
            emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), place, I32(0), _LOCALITY, I32(1))

    def finish(row: Any, half: int, total: Any) -> None:
        added = pointer_to(builder, FLOATS, moved(base, row, base_stride), 4 * LANES * half)
        place = pointer_to(builder, FLOATS, moved(out, row, out_stride), 4 * LANES * half)
        if format in (
            formats.INT4,
            formats.AFFINE_INT4,
        ):  # in a float16 scale, this would underflow
            total = builder.fmul(total, FLOATS(1 / 16))
        builder.store(builder.fadd(total, builder.load(added, align=4)), place, align=4)

    if format == formats.BFLOAT16 and processor.HAS_AMX:
        amx.emit_tile(builder, count, x, x_stride, panel, units, prefetch, finish)
        return
    end = builder.append_basic_block()
    switch = builder.switch(count, end)
    for rows in range(1, most_rows + 1):
        switch.add_case(I64(rows), case := builder.append_basic_block())
        builder.position_at_end(case)
        cells = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(2 * rows)]
        starts = [moved(x, row, x_stride) for row in range(rows)]
        with cgutils.for_range(builder, units) as loop:
            prefetch(loop.index)
            places = [moved(start, loop.index, row_bytes) for start in starts]
            sums = [[builder.load(cells[2 * row + h]) for h in range(2)] for row in range(rows)]
            sums = emit_unit(_Unit(builder, places, moved(panel, loop.index, unit_bytes)), sums)
            for at, cell in enumerate(cells):
                builder.store(sums[at // 2][at % 2], cell)
        for at, cell in enumerate(cells):
            finish(at // 2, at % 2, builder.load(cell))
        builder.branch(end)
    builder.position_at_end(end)


def _tile(*arguments: int) -> None:
    """Its first argument, the format, is a constant of the calling code."""


def _type_tile(_: Any, given: Any, keywords: Any) -> Any:
    is_known = isinstance(given[0], types.IntegerLiteral)
    return types.void(given[0], *[types.int64] * 11) if is_known else None


@lower_builtin(_tile, types.IntegerLiteral, *[types.int64] * 11)  # type: ignore[untyped-decorator]
def _lower_tile(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    _emit_tile(builder, signature.args[0].literal_value, *values[1:])
    return context.get_dummy_value()


declare(_tile, _type_tile)
_NEAR: Final = 4096


def _multiplier(format: int) -> Kernel:
    most_rows, unit_bytes = _UNITS[format][1], FORMATS[format].unit_bytes

    def multiply(
        rows: int,
        x: int,
        x_stride: int,
        panel: int,
        units: int,
        out: int,
        out_stride: int,
        base: int,
        base_stride: int,
        following: int,
    ) -> None:
        tiles, size, first = -(-rows // most_rows), units * unit_bytes, 0
        if tiles == 1 and following == panel + size:
            following = panel + min(size, _NEAR)
        for tile in range(tiles):
            count = (rows - first) // (tiles - tile)
            _tile(
                format,
                count,
                x + first * x_stride,
                x_stride,
                panel,
                units,
                out + first * out_stride,
                out_stride,
                base + first * base_stride,
                base_stride,
                following + size * tile // tiles,
                -(-LINE // tiles),
            )
            first += count

    multiply.__qualname__ = f"multiply_{format}"  # which names its file in the cache
    return Kernel(multiply)


MULTIPLIERS: Final = {format: _multiplier(format) for format in FORMATS}
multiply: Final = caller(10)
"""With a multiplier's address: `out = x @ panel + base`, and `following` is fetched meanwhile."""

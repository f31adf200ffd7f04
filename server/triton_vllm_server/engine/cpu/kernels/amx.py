"""A tile of bfloat16 on Intel's matrix unit, whose registers hold 16 rows of 64 bytes.

Registers 0 to 3 hold the sums, 4 and 5 the rows, and 6 and 7 the two halves of 16 lines.
"""

from collections.abc import Callable
from typing import Any, Final

from llvmlite import ir
from numba.core import cgutils

from triton_vllm_server.engine.cpu.kernels.memory import I8, I64, emit_call, pointer_to
from triton_vllm_server.engine.cpu.kernels.vectors import FLOATS

ROWS: Final = 32
"""A tile reads up to so many rows, of which the last may belong to nobody."""
_HEIGHT, _WIDTH, _LINE = 16, 64, 128
_SETTINGS: Final = b"".join(
    [
        b"\1".ljust(16, b"\0"),
        (bytes([_WIDTH, 0]) * 8).ljust(32, b"\0"),
        bytes([_HEIGHT] * 8 + [0] * 8),
    ]
)
_BLOCK: Final = ir.VectorType(I8, len(_SETTINGS))


def emit_instruction(builder: Any, name: str, *operands: Any) -> None:
    """Tests put an emulation in its place."""
    values = (I8(each) if isinstance(each, int) else each for each in operands)
    emit_call(builder, f"llvm.x86.{name}", ir.VoidType(), *values)


def emit_tile(
    builder: Any,
    count: Any,
    x: Any,
    x_stride: Any,
    panel: Any,
    units: Any,
    prefetch: Callable[[Any], None],
    finish: Callable[[Any, int, Any], None],
) -> None:
    def run(name: str, *operands: Any) -> None:
        emit_instruction(builder, name, *operands)

    def at(address: Any, steps: Any, size: int, offset: Any = 0) -> Any:
        start = builder.add(address, builder.mul(steps, I64(size)))
        return pointer_to(builder, I8, start, offset)

    _configure(builder)
    space = cgutils.alloca_once(builder, FLOATS, 2 * ROWS)
    sums = builder.ptrtoint(space, I64)
    with builder.if_else(builder.icmp_signed("<=", count, I64(_HEIGHT))) as cases:
        for bands, case in enumerate(cases, 1):
            with case:
                for register in range(2 * bands):
                    run("tilezero", register)
                with cgutils.for_range(builder, units) as loop:
                    prefetch(loop.index)
                    for half in range(2):
                        lines = at(panel, loop.index, _HEIGHT * _LINE, half * _WIDTH)
                        run("tileloadd64", 6 + half, lines, I64(_LINE))
                    for band in range(bands):
                        below = builder.mul(x_stride, I64(band * _HEIGHT))
                        run("tileloadd64", 4 + band, at(x, loop.index, _WIDTH, below), x_stride)
                        for half in range(2):
                            run("tdpbf16ps", 2 * band + half, 4 + band, 6 + half)
                for register in range(2 * bands):
                    place = at(sums, I64(register // 2), _HEIGHT * _LINE, register % 2 * _WIDTH)
                    run("tilestored64", register, place, I64(_LINE))
    with cgutils.for_range(builder, count) as loop:
        for half in range(2):
            place = builder.bitcast(at(sums, loop.index, _LINE, half * _WIDTH), space.type)
            finish(loop.index, half, builder.load(place, align=4))


def _configure(builder: Any) -> None:
    """Loading the settings is slow, but a new thread has none, and PyTorch may leave its own."""
    space, wanted = cgutils.alloca_once(builder, _BLOCK), _BLOCK(list(_SETTINGS))
    place = builder.bitcast(space, I8.as_pointer())
    emit_instruction(builder, "sttilecfg", place)
    differences = builder.bitcast(builder.icmp_unsigned("!=", builder.load(space), wanted), I64)
    with builder.if_then(builder.icmp_unsigned("!=", differences, I64(0)), likely=False):
        builder.store(wanted, space)
        emit_instruction(builder, "ldtilecfg", place)

"""A register of floats, as a value in compiled code. A number beside one is spread over it."""

import operator
from collections.abc import Callable
from typing import Any, Final

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, lower_cast, models, register_model

from triton_vllm_server.engine.cpu.kernels.compiling import declare, inline, primitive
from triton_vllm_server.engine.cpu.kernels.memory import I8, I16, I32, I64, emit_call, pointer_to
from triton_vllm_server.engine.cpu.kernels.processor import LANES

FLOATS, INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)
HALVES, SHORTS = ir.VectorType(ir.HalfType(), LANES), ir.VectorType(I16, LANES)
SUFFIX: Final = f"v{LANES}f32"
FLOAT32, FLOAT16, BFLOAT16 = range(3)
"""How `store_as` can write a number."""
INFINITY: Final = float("inf")
_LOWEST_POWER: Final = -60.0  # below it `exp` is 0, which keeps slow subnormal numbers away


class _Vector(types.Type):  # type: ignore[misc]
    pass


vector: Final = _Vector("vector")
_int, _float = types.int64, types.float32
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def emit_spread(builder: Any, value: Any) -> Any:
    kind = ir.VectorType(value.type, LANES)
    first = builder.insert_element(kind(None), value, I32(0))
    return builder.shuffle_vector(first, first, INTS(None))


@lower_cast(types.Number, _Vector)  # type: ignore[untyped-decorator]
def _spread(context: Any, builder: Any, given: Any, _: Any, value: Any) -> Any:
    return emit_spread(builder, context.cast(builder, value, given, _float))


def _define_operator(name: str, instruction: str) -> None:
    for function in (getattr(operator, name), getattr(operator, f"i{name}")):
        declare(function, lambda _, given, __: vector(vector, vector) if vector in given else None)
        lower_builtin(function, _Vector, _Vector)(
            lambda _, builder, __, values: getattr(builder, instruction)(*values)
        )


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(_name, _instruction)


def _intrinsic(name: str, count: int) -> Any:
    return primitive(vector, *[vector] * count)(
        lambda builder, *values: emit_call(builder, f"llvm.{name}.{SUFFIX}", FLOATS, *values)
    )


def _chooser(comparison: str) -> Any:
    """Where `a` is NaN, these give `b`."""
    return primitive(vector, vector, vector)(
        lambda builder, a, b: builder.select(builder.fcmp_ordered(comparison, a, b), a, b)
    )


def _partners(builder: Any, value: Any, distance: int = 1) -> Any:
    return builder.shuffle_vector(value, value, INTS([lane ^ distance for lane in range(LANES)]))


def _reducer(combine: Callable[[Any, Any, Any], Any]) -> Any:
    def reduce(builder: Any, value: Any) -> Any:
        distance = LANES
        while distance := distance // 2:
            value = combine(builder, value, _partners(builder, value, distance))
        return builder.extract_element(value, I32(0))

    return primitive(_float, vector)(reduce)


fma, absolute, rounded = _intrinsic("fma", 3), _intrinsic("fabs", 1), _intrinsic("rint", 1)
larger, smaller = _chooser(">"), _chooser("<")
sum_of, max_of = _reducer(lambda builder, a, b: builder.fadd(a, b)), _reducer(larger)
neighbours: Final = primitive(vector, vector)(_partners)
spread: Final = primitive(vector, vector)(lambda _, value: value)
lanes: Final = primitive(vector)(lambda _: FLOATS([float(lane) for lane in range(LANES)]))


@primitive(vector, vector, vector, vector, vector)
def if_less(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@primitive(vector, _int)
def load(builder: Any, address: Any) -> Any:
    return builder.load(pointer_to(builder, FLOATS, address), align=4)


@primitive(types.void, _int, vector)
def store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, pointer_to(builder, value.type, address), align=1)


def _first_lanes(builder: Any, count: Any) -> Any:
    counts = emit_spread(builder, builder.trunc(count, I32))
    return builder.icmp_signed("<", INTS(list(range(LANES))), counts)


@primitive(vector, _int, _int)
def load_first(builder: Any, address: Any, count: Any) -> Any:
    """At most `count` floats, and then zeros."""
    place, mask = pointer_to(builder, FLOATS, address), _first_lanes(builder, count)
    name = f"llvm.masked.load.{SUFFIX}.p0"
    return emit_call(builder, name, FLOATS, place, I32(4), mask, FLOATS(None))


@primitive(types.void, _int, vector, _int)
def store_first(builder: Any, address: Any, value: Any, count: Any) -> None:
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES))) as (whole, part):
        with whole:  # with AVX2, some processors take long over a masked store
            store(builder, address, value)
        with part:
            place, mask = pointer_to(builder, FLOATS, address), _first_lanes(builder, count)
            name = f"llvm.masked.store.{SUFFIX}.p0"
            emit_call(builder, name, ir.VoidType(), value, place, I32(4), mask)


@primitive(types.void, _int, vector)
def store_octets(builder: Any, address: Any, whole_numbers: Any) -> None:
    integers = builder.fptosi(whole_numbers, INTS)
    store(builder, address, builder.trunc(integers, ir.VectorType(I8, LANES)))


@primitive(types.void, _int, vector)
def _store_float16(builder: Any, address: Any, value: Any) -> None:
    store(builder, address, builder.fptrunc(value, HALVES))


def _to_bfloat16(builder: Any, value: Any) -> Any:
    bits = builder.bitcast(value, INTS)
    to_even = builder.add(builder.and_(builder.lshr(bits, INTS(16)), INTS(1)), INTS(0x7FFF))
    return builder.lshr(builder.add(bits, to_even), INTS(16))


@primitive(types.void, _int, vector)
def _store_bfloat16(builder: Any, address: Any, value: Any) -> None:
    store(builder, address, builder.trunc(_to_bfloat16(builder, value), SHORTS))


@primitive(types.void, _int, vector, _int)
def store_in_pairs(builder: Any, address: Any, value: Any, second: Any) -> None:
    """As the first or the second bfloat16 of each pair. Another thread may write the other."""
    kind, shift = ir.VectorType(I16, 2 * LANES), builder.trunc(builder.shl(second, I64(4)), I32)
    moved = builder.shl(_to_bfloat16(builder, value), emit_spread(builder, shift))
    ones = builder.bitcast(builder.shl(INTS(0xFFFF), emit_spread(builder, shift)), kind)
    place, mask = pointer_to(builder, kind, address), builder.icmp_signed("!=", ones, kind(0))
    name = f"llvm.masked.store.v{2 * LANES}i16.p0"
    emit_call(builder, name, ir.VoidType(), builder.bitcast(moved, kind), place, I32(2), mask)


@primitive(_float, types.uint16)
def from_float16(builder: Any, bits: Any) -> Any:
    return builder.fpext(builder.bitcast(bits, ir.HalfType()), ir.FloatType())


@primitive(types.uint16, _float)
def to_float16(builder: Any, value: Any) -> Any:
    return builder.bitcast(builder.fptrunc(value, ir.HalfType()), I16)


@primitive(_float, types.int32)
def from_bits(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, ir.FloatType())


@primitive(vector, vector)
def _power_of_two(builder: Any, whole: Any) -> Any:
    exponent = builder.add(builder.fptosi(whole, INTS), INTS(127))
    return builder.bitcast(builder.shl(exponent, INTS(23)), FLOATS)


@inline
def store_as(kind: int, address: int, place: int, value: Any) -> None:
    """From element number `place` on."""
    if kind == FLOAT32:
        store(address + 4 * place, value)
    elif kind == BFLOAT16:
        _store_bfloat16(address + 2 * place, value)
    else:
        _store_float16(address + 2 * place, value)


@inline
def exp(x: Any) -> Any:
    within = smaller(80.0, larger(_LOWEST_POWER, x))
    whole = rounded(within * 1.4426950408889634)
    r = fma(whole, 2.12194440e-4, fma(whole, -0.693359375, within))  # ln 2, in two parts
    series = fma(r, fma(r, fma(r, fma(r, 1 / 720, 1 / 120), 1 / 24), 1 / 6), 0.5)
    return if_less(x, _LOWEST_POWER, 0, fma(r, fma(r, series, 1), 1) * _power_of_two(whole))


@inline
def tanh(x: Any) -> Any:
    square = x * x
    near_zero = x * fma(square, fma(square, 2 / 15, -1 / 3), 1)  # where the other way cancels
    return if_less(square, 0.01, near_zero, 1 - 2 / (exp(x + x) + 1))

"""Addresses: how Python makes them, and how compiled code reads them."""

import contextlib
import mmap
from typing import Any, Final

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from triton_vllm_server.engine.cpu.kernels.compiling import primitive

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
LINE: Final = 64  # bytes of the processor's cache
_NO_RESERVE: Final = 0x4000
_HUGE_PAGE: Final = 2 << 20
_ARENA_BYTES: Final = 64 << 20


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def address_of(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def reserve(shape: Any, dtype: Any, *, huge: bool = False) -> Any:
    """Zeros that take memory only where they are written."""
    count = int(np.prod(shape))
    size = round_up(max(count, 1) * np.dtype(dtype).itemsize, _HUGE_PAGE if huge else 1)
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE)
    with contextlib.suppress(OSError):  # a kernel without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, dtype, count).reshape(shape)


class Arena:
    """Gives out zeroed bytes in a row, so that small arrays can share huge pages."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def take(self, size: int) -> Any:
        if size > len(self._free):
            self._free = reserve(max(size, _ARENA_BYTES), np.uint8, huge=True)
        taken, self._free = self._free[:size], self._free[round_up(size, LINE) :]
        return taken


class Layout:
    """The fields of a record that Python fills in, and compiled code reads through `at`."""

    def __init__(self, integers: str, floats: str = "") -> None:
        fields = [(name, "i8") for name in integers.split()]
        self.dtype = np.dtype(fields + [(name, "f4") for name in floats.split()], align=True)
        self.at = _pointer(numba.from_dtype(self.dtype), ir.ArrayType(I8, self.dtype.itemsize))

    def __call__(self, **fields: Any) -> "Record":
        return Record(self.dtype, fields)


class Record:
    """A field may be an array, or anything with an `address`, which the record keeps alive."""

    def __init__(self, dtype: Any, fields: dict[str, Any]) -> None:
        self._kept, self.fields = list(fields.values()), np.zeros((), dtype)
        self.address = address_of(self.fields)
        for name, value in fields.items():
            is_array = isinstance(value, np.ndarray)
            self.fields[name] = address_of(value) if is_array else getattr(value, "address", value)

    def keep(self, *more: object) -> "Record":
        self._kept += more
        return self


def _pointer(kind: Any, element: Any) -> Any:
    return primitive(kind, types.int64)(lambda builder, at: pointer_to(builder, element, at))


def pointer_to(builder: Any, element: Any, address: Any, offset: Any = 0) -> Any:
    offset = I64(offset) if isinstance(offset, int) else offset
    return builder.inttoptr(builder.add(address, offset), element.as_pointer())


def emit_call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    """Of one of LLVM's intrinsics, or of the C library."""
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def caller(count: int) -> Any:
    """Compiled code calls a `Kernel` of `count` arguments through this, by its address."""

    def call(builder: Any, address: Any, *values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [I64] * count)
        builder.call(builder.inttoptr(address, kind.as_pointer()), values)

    return primitive(types.void, *[types.int64] * (1 + count))(call)


floats: Final = _pointer(types.CPointer(types.float32), ir.FloatType())
octets: Final = _pointer(types.CPointer(types.uint8), I8)
shorts: Final = _pointer(types.CPointer(types.uint16), I16)
ints: Final = _pointer(types.CPointer(types.int32), I32)
longs: Final = _pointer(types.CPointer(types.int64), I64)

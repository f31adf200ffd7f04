"""Import it before the kernels, and they take the AMX path with each instruction done by NumPy."""

import ctypes
import os
import tempfile
import threading

import numpy as np
from llvmlite import ir

from triton_vllm_server.engine.cpu.kernels import processor

_cache = tempfile.TemporaryDirectory()  # since the compiled code holds this process's addresses
os.environ["TRITON_VLLM_CACHE"] = _cache.name
processor.HAS_AMX = processor.HAS_BFLOAT16 = processor.HAS_AVX512 = True
processor.LANES, processor.PANEL = 16, 32

from triton_vllm_server.engine.cpu.kernels import amx  # noqa: E402


class Unit(threading.local):
    """As in Intel's manual. Each thread has its own registers, at first not configured."""

    def __init__(self):
        self.settings, self.tiles = bytes(64), []

    def sttilecfg(self, address, *_):
        ctypes.memmove(address, self.settings, 64)

    def ldtilecfg(self, address, *_):
        self.settings = settings = ctypes.string_at(address, 64)
        widths, heights = np.frombuffer(settings[16:48], "<u2"), list(settings[48:])
        assert settings[0] == 1 and not any(settings[1:16])
        assert not any([*widths[8:], *heights[8:]]) and max(widths) <= 64 and max(heights) <= 16
        self.tiles = [np.zeros(shape, np.uint8) for shape in zip(heights[:8], widths, strict=False)]

    def tilezero(self, tile, *_):
        self.tiles[tile][:] = 0

    def tileloadd64(self, tile, address, stride):
        for number, row in enumerate(self.tiles[tile]):
            ctypes.memmove(row.ctypes.data, address + number * stride, len(row))

    def tilestored64(self, tile, address, stride):
        for number, row in enumerate(self.tiles[tile]):
            ctypes.memmove(address + number * stride, row.ctypes.data, len(row))

    def tdpbf16ps(self, *tiles):
        assert len(set(tiles)) == 3
        sums, *factors = (self.tiles[each] for each in tiles)
        a, b = ((f.view(np.uint16).astype(np.uint32) << 16).view(np.float32) for f in factors)
        pairs = a.reshape(len(a), -1, 1, 2), b.reshape(1, len(b), -1, 2)
        with np.errstate(all="ignore"):  # in the rows that belong to nobody
            sums.view(np.float32)[:] += (pairs[0] * pairs[1]).sum(3).sum(1)


UNIT, NAMES, I64 = Unit(), [name for name in vars(Unit) if name[0] != "_"], ir.IntType(64)


@ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
def execute(instruction, *operands):
    getattr(UNIT, NAMES[instruction])(*operands)


def emit_instruction(builder, name, *operands):
    def as_number(operand):
        if isinstance(operand, int):
            return I64(operand)
        return operand if operand.type == I64 else builder.ptrtoint(operand, I64)

    kind = ir.FunctionType(ir.VoidType(), [I64] * 4).as_pointer()
    function = builder.inttoptr(I64(ctypes.cast(execute, ctypes.c_void_p).value), kind)
    builder.call(function, [as_number(each) for each in (NAMES.index(name), *operands, 0, 0)][:4])


amx.emit_instruction = emit_instruction

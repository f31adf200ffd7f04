"""Threads that share the items of an operation.

Each has a range of its own, which keeps its reading of memory in order, and then takes from the
others'. So one that is late, or asleep, holds nobody up.
"""

import threading
from typing import Any, Final

import numpy as np
from llvmlite import ir
from numba import types

from triton_vllm_server.engine.cpu.kernels.compiling import Kernel, inline, primitive
from triton_vllm_server.engine.cpu.kernels.memory import (
    I64,
    LINE,
    Layout,
    address_of,
    caller,
    emit_call,
    longs,
    pointer_to,
    reserve,
)

SCRATCH_BYTES: Final = 512 << 20
"""Of each thread. Only what it writes takes memory."""

_SPINNING, _YIELDING = 20_000, 1_000_000  # cycles of waiting, after which a thread does less
_SCHED_YIELD, _FUTEX, _FUTEX_WAIT, _FUTEX_WAKE = 24, 202, 128, 129
_APART: Final = 2 * LINE  # processors fetch lines in pairs
_TASK: Final = Layout("threads function operation batch rows blocks width groups")
_DONE, _MEMBERS = _APART, 2 * _APART
"""After the task lie the count of finished items, and then each thread's own words."""
_RANGE, _ASLEEP = 0, 8  # a range has its end in the high half, and its next item in the low one
_LOW: Final = (1 << 32) - 1
_task: Final = _TASK.at
_int: Final = types.int64

call_operation: Final = caller(6)
"""With the operation, the batch, a first and a last row, a column and the thread's scratch."""


class Team:
    def __init__(self, size: int) -> None:
        """Whoever runs an operation is its first member. The others live as long as the process."""
        self.size = size
        self._words = reserve((_MEMBERS + size * _APART) // 8, np.int64)
        self._scratch = [reserve(SCRATCH_BYTES, np.uint8) for _ in range(size)]
        self.address, self.scratch = address_of(self._words), address_of(self._scratch[0])
        self.use(size)
        work = _help.compiled.ctypes
        for member in range(1, size):
            threading.Thread(target=self._work, args=(work, member), daemon=True).start()

    def use(self, threads: int) -> None:
        self._words[0] = min(threads, self.size)

    def _work(self, work: Any, member: int) -> None:
        work(self.address, member, address_of(self._scratch[member]))


@primitive(_int, _int)
def _peek(builder: Any, address: Any) -> Any:
    return builder.load_atomic(pointer_to(builder, I64, address), "seq_cst", 8)


@primitive(_int, _int, _int)
def _swap(builder: Any, address: Any, value: Any) -> Any:
    return builder.atomic_rmw("xchg", pointer_to(builder, I64, address), value, "seq_cst")


@primitive(_int, _int, _int)
def _fetch_add(builder: Any, address: Any, value: Any) -> Any:
    return builder.atomic_rmw("add", pointer_to(builder, I64, address), value, "seq_cst")


@primitive(_int)
def _pause(builder: Any) -> Any:
    """Gives the time in cycles."""
    emit_call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    return emit_call(builder, "llvm.readcyclecounter", I64)


@primitive(_int, _int, _int, _int, _int)
def _system_call(builder: Any, *values: Any) -> Any:
    return emit_call(builder, "syscall", I64, *values, I64(0))


@inline
def _has_items(words: int) -> bool:
    bounds = _peek(words + _RANGE)
    return bool(bounds & _LOW < bounds >> 32)


@inline
def _wait_for(address: int, member: int, items: int) -> None:
    """For all `items` to be done, or else for any to do. Other programs may need the core."""
    words, began = address + _MEMBERS + member * _APART, _pause()
    while not (_peek(address + _DONE) == items if items else _has_items(words)):
        waited = _pause() - began
        if waited > _YIELDING:
            _swap(words + _ASLEEP, 1)
            if not (_peek(address + _DONE) == items if items else _has_items(words)):
                _system_call(_FUTEX, words + _ASLEEP, _FUTEX_WAIT, 1)
            _swap(words + _ASLEEP, 0)
            if not items:
                return
        elif waited > _SPINNING:
            _system_call(_SCHED_YIELD, 0, 0, 0)


@inline
def _wake(words: int) -> None:
    if _peek(words + _ASLEEP) and _swap(words + _ASLEEP, 0):
        _system_call(_FUTEX, words + _ASLEEP, _FUTEX_WAKE, 1)


@inline
def _take_items(address: int, member: int, scratch: int) -> None:
    """The task cannot change while a thread holds one of its items, so it is read only then."""
    task, done = _task(address), 0
    threads = _peek(address)
    for turn in range(threads):
        words = address + _MEMBERS + (member + turn) % threads * _APART
        while _has_items(words):
            bounds = _fetch_add(words + _RANGE, 1)
            if bounds & _LOW >= bounds >> 32:
                break
            block, column = divmod(bounds & _LOW, task.width)
            if task.groups:
                first, last = longs(task.groups)[block], longs(task.groups)[block + 1]
            else:
                first = task.rows * block // task.blocks
                last = task.rows * (block + 1) // task.blocks
            call_operation(task.function, task.operation, task.batch, first, last, column, scratch)
            done += 1
    if done:
        _fetch_add(address + _DONE, done)
        _wake(address + _MEMBERS)


@Kernel
def _help(address: int, member: int, scratch: int) -> None:
    while True:
        _wait_for(address, member, 0)
        _take_items(address, member, scratch)


@inline
def share(
    address: int,
    scratch: int,
    function: int,
    operation: int,
    batch: int,
    rows: int,
    height: int,
    width: int,
    groups: int,
) -> None:
    """An item is one of `width` columns of up to `height` rows, and a thread does it whole.

    With `groups`, that list has the first row of each of `height` blocks, and then `rows`.
    """
    task = _task(address)
    blocks = height if groups else max(-(-rows // height), min(rows, task.threads // width))
    items = blocks * width
    if items == 1:
        call_operation(function, operation, batch, 0, rows, 0, scratch)
        return
    task.function, task.operation, task.batch = function, operation, batch
    task.rows, task.blocks, task.width, task.groups = rows, blocks, width, groups
    _swap(address + _DONE, 0)
    threads = min(task.threads, items)
    for member in range(threads - 1, -1, -1):
        words = address + _MEMBERS + member * _APART
        _swap(words + _RANGE, (items * (member + 1) // threads << 32) + items * member // threads)
        _wake(words)
    _take_items(address, 0, scratch)
    _wait_for(address, 0, items)

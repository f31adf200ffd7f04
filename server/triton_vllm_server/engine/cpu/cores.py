"""Divides the cores among the engines that are busy now, in all of this user's servers.

Threads of a matrix product wait for each other by spinning. Two engines that each take every core
spend most of their time waiting for a thread that is not running, and are ten times slower.
"""

import contextlib
import fcntl
import mmap
import os
import struct
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Final

import numpy as np

_SLOT_BYTES: Final = 8
_LONGEST_STEP: Final = 10.0  # for so long, an engine that was killed in a step counts as busy
_BETWEEN_STEPS: Final = 0.25
_MAX_ENGINES: Final = 256


class CoreShare:
    """Each engine locks a slot in a file, and writes there until when it counts as busy."""

    def __init__(self, cores: int, folder: Path = Path("/tmp")) -> None:
        """Not in TMPDIR, which each server has to itself. Raises `OSError` if it is read-only."""
        self._cores = cores
        allowed = zlib.crc32(repr(sorted(os.sched_getaffinity(0))).encode())
        file = folder / f"triton-vllm-cores-{os.getuid()}-{allowed:x}"
        self._file = os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        os.ftruncate(self._file, _MAX_ENGINES * _SLOT_BYTES)
        self._busy_until = np.frombuffer(mmap.mmap(self._file, 0), np.float64)
        self._slot = next(filter(self._lock, range(_MAX_ENGINES)), 0)

    @contextlib.contextmanager
    def step(self) -> Iterator[int]:
        """Gives the number of cores that are this engine's for one step."""
        self._busy_until[self._slot] = (now := time.time()) + _LONGEST_STEP
        left = self._busy_until - now
        try:
            yield max(self._cores // max(int(((left > 0) & (left <= _LONGEST_STEP)).sum()), 1), 1)
        finally:
            self._busy_until[self._slot] = time.time() + _BETWEEN_STEPS

    def _lock(self, slot: int) -> bool:
        start = slot * _SLOT_BYTES
        wanted = struct.pack("hhqqi", fcntl.F_WRLCK, os.SEEK_SET, start, _SLOT_BYTES, 0)
        try:
            fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, wanted + bytes(4))
        except BlockingIOError:
            return False
        return True

"""Divides the cores among the engines that are busy now, in all of this user's servers.

Threads of a matrix product wait for each other by spinning. Two engines that each take every core
spend most of their time waiting for a thread that is not running, and are ten times slower.
"""

import contextlib
import fcntl
import itertools
import os
import struct
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Final

_BUSY_UNTIL: Final = struct.Struct("d")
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
        self._offset = next(filter(self._lock, itertools.count(0, _BUSY_UNTIL.size)))

    @contextlib.contextmanager
    def step(self) -> Iterator[int]:
        """Gives the number of cores that are this engine's for one step."""
        self._busy_for(_LONGEST_STEP)
        slots, now = os.pread(self._file, _MAX_ENGINES * _BUSY_UNTIL.size, 0), time.time()
        ends = (end for (end,) in _BUSY_UNTIL.iter_unpack(slots))
        busy = sum(0 < end - now <= _LONGEST_STEP for end in ends)
        try:
            yield max(self._cores // max(busy, 1), 1)
        finally:
            self._busy_for(_BETWEEN_STEPS)

    def _busy_for(self, seconds: float) -> None:
        os.pwrite(self._file, _BUSY_UNTIL.pack(time.time() + seconds), self._offset)

    def _lock(self, offset: int) -> bool:
        wanted = struct.pack("hhqqi", fcntl.F_WRLCK, os.SEEK_SET, offset, _BUSY_UNTIL.size, 0)
        try:
            fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, wanted + bytes(4))
        except BlockingIOError:
            return False
        return True

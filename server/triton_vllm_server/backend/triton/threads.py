"""Keeps Triton's own threads on one core, where they seldom pre-empt each other.

Triton 2.51 takes two locks in both orders when a gRPC cancel meets a response. With its threads
on one core under SCHED_BATCH, and the outbox's late FINAL flag, that race is not met in practice.
"""

import contextlib
import os
from pathlib import Path


def is_embedded_triton(pid: int) -> bool:
    """Whether this is the Triton 2.51 of the `nvidia-pytriton` wheel."""
    try:
        return "pytriton" in Path(f"/proc/{pid}/exe").readlink().parts
    except OSError:
        return False


def release_own_process(triton: int) -> None:
    """A stub that a pinned thread started inherits the pin, and would pass it to its engine."""
    for thread in _threads(os.getpid()):
        with contextlib.suppress(OSError):
            os.sched_setaffinity(thread, os.sched_getaffinity(triton))
            if os.sched_getscheduler(thread) == os.SCHED_BATCH:
                os.sched_setscheduler(thread, os.sched_getscheduler(triton), os.sched_param(0))


class TritonThreads:
    def __init__(self, triton: int) -> None:
        self._triton = triton
        cores = sorted(os.sched_getaffinity(triton))
        self._core = cores[triton % len(cores)]  # several servers spread out; their models agree
        # The main thread only waits for signals. Left alone, it remembers the cores allowed.
        self._seen = {triton}

    def pin_new(self) -> None:
        """Triton starts its gRPC threads after the models have loaded, and more under load."""
        threads = _threads(self._triton)
        for thread in threads - self._seen:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(thread, {self._core})
                os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))
        self._seen = threads | {self._triton}


def _threads(pid: int) -> set[int]:
    try:
        return {int(name) for name in os.listdir(f"/proc/{pid}/task")}
    except OSError:
        return set()

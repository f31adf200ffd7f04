"""One writer at a time, among processes."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from triton_vllm_server.launcher.console import say


@contextlib.contextmanager
def exclusively(lock_file: Path) -> Iterator[int]:
    """Yields the lock's descriptor: a child that inherits it holds the lock even if we die."""
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    with lock_file.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("another process is setting up the runtime; waiting for it")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield lock.fileno()

"""An engine's processes, as seen from outside. Each method reads /proc, so call it in a thread."""

import contextlib
import os
import time
from pathlib import Path
from typing import Final

import psutil

GRACE_SECONDS: Final = 6.0
"""For an engine to exit by itself, which lets its workers remove their shared memory."""
_MIB: Final = 1 << 20
_ENGINES_OWN: Final = ("VLLM", "python", "triton-vllm")


class ProcessTree:
    def __init__(self, root: int) -> None:
        self._known: set[psutil.Process] = set()
        with contextlib.suppress(psutil.Error):
            self._known.add(psutil.Process(root))
        self._roots = tuple(self._known)
        self._peak = 0

    def note_descendants(self) -> None:
        for root in self._roots:
            with contextlib.suppress(psutil.Error):
                self._known.update(root.children(recursive=True))
        self._known = set(filter(_is_alive, self._known))

    def memory(self) -> int:
        """What ending them would give back: not the pages that they share with the warm parent."""
        self.note_descendants()
        total = 0
        for process in self._known:
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().uss
        return total

    def effort(self) -> object:
        """Changes while they download, read weights or compile, but not as they spin or log."""
        self.note_descendants()
        disk = resident = 0
        compiling = 0.0
        for process in self._known:
            with contextlib.suppress(psutil.Error, ValueError), process.oneshot():
                resident += process.memory_info().rss
                times = process.cpu_times()
                compiling += times.children_user
                compiling += 0 if process.name().startswith(_ENGINES_OWN) else times.user
                counters = process.io_counters()
                disk += counters.read_bytes + counters.write_bytes
        self._peak = max(self._peak, resident)
        return (disk + _being_downloaded()) // _MIB, self._peak // (64 * _MIB), round(compiling, 1)

    def end(self) -> None:
        """Return once they are gone, and their memory with them."""
        deadline = time.monotonic() + GRACE_SECONDS
        while any(map(_can_exit, self._roots)) and time.monotonic() < deadline:
            time.sleep(0.01)
        deadline = time.monotonic() + 5 * GRACE_SECONDS  # giving back a GPU can take long
        while (alive := list(filter(_is_alive, self._known))) and time.monotonic() < deadline:
            for process in alive:
                with contextlib.suppress(psutil.Error):
                    if "resource_tracker" not in " ".join(process.cmdline()):
                        process.kill()
            time.sleep(0.01)


def _being_downloaded() -> int:
    """An engine may wait for a file that another one, of the same model, is fetching."""
    home = os.environ.get("HF_HOME") or Path("~/.cache/huggingface").expanduser()
    size = 0
    for file in Path(os.environ.get("HF_HUB_CACHE") or Path(home, "hub")).glob("*/blobs/*.incomp*"):
        with contextlib.suppress(OSError):
            size += file.stat().st_blocks * 512
    return size


def _status(process: psutil.Process) -> str:
    try:
        return process.status() if process.is_running() else psutil.STATUS_DEAD
    except psutil.Error:
        return psutil.STATUS_DEAD


def _is_alive(process: psutil.Process) -> bool:
    return _status(process) not in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)


def _can_exit(process: psutil.Process) -> bool:
    return _is_alive(process) and _status(process) != psutil.STATUS_STOPPED

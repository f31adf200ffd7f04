"""Clear up after a launcher, however it ends.

Run as a script, this reads `+GROUP` and `-GROUP` lines from a pipe that only the launcher holds.
When the pipe closes, it kills the process groups still listed and removes the workspace. It
imports only the standard library, so that it starts at once and stays small.
"""

import contextlib
import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import NamedTuple

SHARED_MEMORY = Path("/dev/shm")
# What Python and OpenMP leave there when killed. Any other mapped file may be the user's.
_SCRATCH = re.compile(r"/dev/shm/(psm_[0-9a-f]+|__KMP_REGISTERED_LIB_[0-9_]+)$", re.MULTILINE)
_PATIENCE_SECONDS = 30  # a process may take long to give back a GPU


class _Process(NamedTuple):
    parent: int
    group: int


def end_group(group: int) -> None:
    """Kill a process group and its descendants, wait for their end, and remove their scratch."""
    living = _living()
    doomed = found = {pid for pid, process in living.items() if process.group == group}
    while found := {pid for pid, each in living.items() if each.parent in found} - doomed:
        doomed = doomed | found
    scratch = {name for pid in doomed for name in _SCRATCH.findall(_read(pid, "maps"))}
    for target in (-group, *doomed):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(target, signal.SIGKILL)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while doomed & _living().keys() and time.monotonic() < deadline:
        time.sleep(0.05)
    for name in scratch:
        _unlink(SHARED_MEMORY / name)


def remove_triton_memory(workspace: Path) -> None:
    """Triton's regions are named after the workspace."""
    for region in SHARED_MEMORY.glob(f"{workspace.name}_*"):
        _unlink(region)


def remove_workspace(workspace: Path) -> None:
    remove_triton_memory(workspace)
    shutil.rmtree(workspace, ignore_errors=True)


def _living() -> dict[int, _Process]:
    living = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        fields = _read(pid, "stat").rpartition(")")[2].split()
        # A process shows as a zombie while its other threads still hold its ports and memory.
        if fields and (fields[0] != "Z" or int(fields[17]) > 1):
            living[pid] = _Process(parent=int(fields[1]), group=int(fields[2]))
    return living


def _read(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""


def _unlink(file: Path) -> None:
    with contextlib.suppress(OSError):
        file.unlink()


def _watch(workspace: Path) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    groups: set[int] = set()
    for line in sys.stdin:
        (groups.add if line[0] == "+" else groups.discard)(int(line[1:]))
    for group in groups:
        end_group(group)
    remove_workspace(workspace)


if __name__ == "__main__":
    _watch(Path(sys.argv[1]))

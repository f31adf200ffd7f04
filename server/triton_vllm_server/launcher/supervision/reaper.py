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
# What Python, OpenMP and vLLM leave there when killed. Any other mapped file may be the user's.
_LEAKED_NAME = re.compile(r"psm_|sem\.mp-|__KMP_REGISTERED_LIB_|vllm_dist_")
_MAPPED_INODE = re.compile(r" (\d+) +/dev/shm/")  # a semaphore is mapped under another name
_SHARED_MEMORY_LIST = "shared-memory"
_KILL_TIMEOUT = 30  # a process may take long to give back a GPU


class _ProcessIds(NamedTuple):
    parent: int
    group: int


def record_shared_memory(group: int, workspace: Path) -> None:
    """List the shared memory of a group's processes, since a dead one no longer shows its own."""
    maps = "".join(_read(pid, "maps") for pid in _process_tree(group))
    inodes = set(map(int, _MAPPED_INODE.findall(maps)))
    with contextlib.suppress(OSError), (workspace / _SHARED_MEMORY_LIST).open("a") as listing:
        for file in os.scandir(SHARED_MEMORY):
            if _LEAKED_NAME.match(file.name) and file.inode() in inodes:
                print(file.name, file=listing)


def kill_group(group: int, workspace: Path) -> None:
    """Kill a process group and its descendants, and wait until they are gone."""
    record_shared_memory(group, workspace)
    targets = _process_tree(group)
    for target in (-group, *targets):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(target, signal.SIGKILL)
    deadline = time.monotonic() + _KILL_TIMEOUT
    while targets & _living().keys() and time.monotonic() < deadline:
        time.sleep(0.05)


def remove_shared_memory(workspace: Path) -> None:
    """Remove Triton's regions, which are named after the workspace, and the recorded files."""
    listing = workspace / _SHARED_MEMORY_LIST
    listed = []
    with contextlib.suppress(OSError):
        listed = [SHARED_MEMORY / name for name in listing.read_text().splitlines()]
    for file in (*SHARED_MEMORY.glob(f"{workspace.name}_*"), *listed, listing):
        with contextlib.suppress(OSError):
            file.unlink()


def remove_workspace(workspace: Path) -> None:
    remove_shared_memory(workspace)
    shutil.rmtree(workspace, ignore_errors=True)


def _process_tree(group: int) -> set[int]:
    living = _living()
    tree = found = {pid for pid, process in living.items() if process.group == group}
    while found := {pid for pid, each in living.items() if each.parent in found} - tree:
        tree = tree | found
    return tree


def _living() -> dict[int, _ProcessIds]:
    living = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        fields = _read(pid, "stat").rpartition(")")[2].split()
        # A process shows as a zombie while its other threads still hold its ports and memory.
        if fields and (fields[0] != "Z" or int(fields[17]) > 1):
            living[pid] = _ProcessIds(parent=int(fields[1]), group=int(fields[2]))
    return living


def _read(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""


def _watch(workspace: Path) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    groups: set[int] = set()
    for line in sys.stdin:
        (groups.add if line[0] == "+" else groups.discard)(int(line[1:]))
    for group in groups:
        kill_group(group, workspace)
    remove_workspace(workspace)


if __name__ == "__main__":
    _watch(Path(sys.argv[1]))

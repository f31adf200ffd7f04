"""The cores and memory that this process may use, container limits included."""

import contextlib
import math
import os
import tempfile
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_CPUS = Path("/sys/devices/system/cpu")


def usable_cores(cgroup: Path = _CGROUP) -> int:
    """Physical cores, since a core's second thread slows matrix products down."""
    allowed = os.sched_getaffinity(0)
    cores = {_read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in allowed}
    quota = _read(cgroup / "cpu.max").split() or [
        _read(cgroup / "cpu/cpu.cfs_quota_us"),
        _read(cgroup / "cpu/cpu.cfs_period_us"),
    ]
    if all(part.isdigit() for part in quota):
        return min(len(cores), math.ceil(int(quota[0]) / int(quota[1])))
    return len(cores)


def usable_memory(cgroup: Path = _CGROUP) -> int:
    """The total and not what is free now, so that every start makes the same choices."""
    total: int = psutil.virtual_memory().total
    limit = _read(cgroup / "memory.max") or _read(cgroup / "memory/memory.limit_in_bytes")
    return min(total, int(limit)) if limit.isdigit() else total


def memory_nodes() -> int:
    return len(list(Path("/sys/devices/system/node").glob("node[0-9]*")))


def cache_folders() -> list[Path]:
    """The one that is named comes first. In an image it may be read-only, unlike the user's own."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "triton-vllm")
    named = os.environ.get("TRITON_VLLM_CACHE")
    return [Path(named).absolute(), usual] if named else [usual]


def writable_cache(*names: str) -> Path:
    for folder in (each.joinpath(*names) for each in cache_folders()):
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return Path(tempfile.mkdtemp(prefix=f"{names[0]}-"))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""

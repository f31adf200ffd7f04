"""What this machine can run, and the cache in which runtimes are built."""

import contextlib
import errno
import fcntl
import platform
import shutil
from collections.abc import Iterator
from pathlib import Path

from triton_vllm_server.config.machine import cache_folders
from triton_vllm_server.launcher.console import LaunchError, say

OLDEST_GLIBC = (2, 35)


def cache_folder() -> Path:
    return cache_folders()[0]


def check_platform() -> None:
    system, processor = platform.system(), platform.machine()
    libc, version = platform.libc_ver()
    release = tuple(map(int, version.split(".")[:2])) if libc == "glibc" else ()
    if (system, processor) != ("Linux", "x86_64") or release < OLDEST_GLIBC:
        found = f"{processor} {system}" + (f" with {libc} {version}" if libc else "")
        raise LaunchError(
            "the embedded Triton needs x86-64 Linux with glibc 2.35 or later (Ubuntu 22.04, "
            f"Debian 12), and this is {found}.\nRun the server in a container with "
            "`docker compose up`, or on another machine; llm-client and llm-gateway run anywhere."
        )


def check_disk(folder: Path, gigabytes: int) -> None:
    free = shutil.disk_usage(folder).free / 1e9
    if free < gigabytes:
        raise disk_full(folder, f"the runtime needs {gigabytes} GB, and {free:.1f} GB are free")


def disk_full(folder: Path, detail: str) -> LaunchError:
    return LaunchError(
        f"there is not enough disk space for {folder}: {detail}.\n"
        "Free some space, or set TRITON_VLLM_CACHE and UV_CACHE_DIR to folders on a larger disk."
    )


def explain(error: OSError) -> str:
    where = f"{error.filename}: " if error.filename else ""
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    remedy = "\nFree some space, or set TMPDIR to a folder on another disk." if full else ""
    return f"{where}{error.strerror or error}.{remedy}"


@contextlib.contextmanager
def exclusively(lock_file: Path) -> Iterator[int]:
    """One process at a time. A child that inherits the descriptor holds the lock if we die."""
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    with lock_file.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("another process is setting up the runtime; waiting for it")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield lock.fileno()

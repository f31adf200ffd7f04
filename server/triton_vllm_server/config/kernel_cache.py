"""Where the CPU's compiled kernels are kept, and compiling them ahead of need."""

import contextlib
import functools
import hashlib
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from triton_vllm_server.config.machine import writable_cache

_SOURCES: Final = Path(__file__).parents[1] / "engine" / "cpu" / "kernels"
_COMPILE: Final = (
    "import sys; sys.path.append(sys.argv[1]);"
    "from triton_vllm_server.engine.cpu.kernels.compiling import load_all; load_all()"
)


@functools.cache
def kernel_folder() -> Path:
    """Of this release's kernels. Within it, Numba tells processors and its own releases apart."""
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(_SOURCES.glob("*.py")))))
    return writable_cache("kernels", digest.hexdigest()[:16])


@contextlib.contextmanager
def compiling_kernels(python: object) -> Iterator[None]:
    """In a process of its own, unless it has been done. If that fails, an engine will say why."""
    if any(kernel_folder().iterdir()):
        yield
        return
    command = [str(python), "-c", _COMPILE, str(Path(__file__).parents[2])]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        yield

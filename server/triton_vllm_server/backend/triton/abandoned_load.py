"""Triton gives up on a loading stub that stands still for a second, as on a swamped machine.

It does not tell the stub, and then waits for ever for it to exit.
"""

import contextlib
import os
import sys
from pathlib import Path
from typing import Final

_WAIT4: Final = ("61", "260")  # on x86-64 and on AArch64


def exit_if_load_abandoned() -> None:
    """So that the load fails with a cause, and can be tried again."""
    for thread in Path(f"/proc/{os.getppid()}/task").glob("*"):
        with contextlib.suppress(OSError, ValueError):  # some kernels keep this from a child
            call, awaited, *_ = (thread / "syscall").read_text().split()
            if call in _WAIT4 and int(awaited, 16) == os.getpid():
                words = "Triton gave up on a model that stood still as it loaded; load it again"
                print(f"[triton-vllm] {words}", file=sys.stderr, flush=True)
                os._exit(1)

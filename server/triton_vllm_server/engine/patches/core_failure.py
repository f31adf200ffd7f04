"""Brings back why vLLM's core could not start.

Every release needs it: the core only logs its exception, so a failed load would have no cause.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

from vllm.v1.engine.core import EngineCoreProc

from triton_vllm_protocol.errors import InternalError
from triton_vllm_server.engine.interface import PROCESS_DIED, engine_stopped

_run_core: Final = EngineCoreProc.run_engine_core


def run_core(*args: Any, **options: Any) -> None:
    """In the core's process, whether that is forked or spawned."""
    try:
        _run_core(*args, **options)
    except Exception as error:
        with contextlib.suppress(OSError):
            _report().write_text(f"{type(error).__name__}: {error}", errors="replace")
        raise


@contextlib.contextmanager
def with_the_cores_cause() -> Iterator[None]:
    EngineCoreProc.run_engine_core = staticmethod(run_core)
    try:
        yield
    except Exception as error:
        if _report().exists():
            raise InternalError(_report().read_text(errors="replace")) from None
        if "Engine core initialization failed" in str(error):  # with no exception: it was killed
            raise engine_stopped(PROCESS_DIED) from None
        raise


def _report() -> Path:
    return Path(tempfile.gettempdir(), "core-failure")

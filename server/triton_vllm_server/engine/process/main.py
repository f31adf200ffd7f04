"""The life of an engine's process: vLLM's front end, with vLLM's core as its child."""

import contextlib
import logging
import os
import select
import socket
import sys
import tempfile
import threading
import time
from typing import NoReturn

import psutil
import uvloop
from setproctitle import setproctitle  # type: ignore[import-not-found]  # only in the runtime

from triton_vllm_server.engine.environment import prepare_engine
from triton_vllm_server.engine.interface import Engine, EngineSpec
from triton_vllm_server.engine.process.children import end_children_with_parent
from triton_vllm_server.engine.process.host import EngineHost
from triton_vllm_server.engine.process.tree import GRACE_SECONDS
from triton_vllm_server.engine.stats import Stats


def run_engine(descriptor: int) -> NoReturn:
    end_children_with_parent()
    try:
        uvloop.run(_serve(socket.socket(fileno=descriptor)))
    finally:
        os._exit(1)


async def _serve(connection: socket.socket) -> None:
    host = EngineHost(_create_engine)
    logger = logging.getLogger("triton_vllm_server")
    logger.handlers, logger.propagate = [_ToStub(host)], False
    logger.setLevel(logging.INFO)
    watched = connection.dup()
    threading.Thread(target=_exit_with_the_stub, args=(watched,), daemon=True).start()
    await host.serve(connection)
    watched.shutdown(socket.SHUT_RDWR)  # the core has a copy of it too
    if host.engine:
        await host.engine.shut_down()
    _exit()


def _create_engine(spec: EngineSpec, stats: Stats) -> Engine:
    setproctitle(f"triton-vllm: engine of {spec.name}")
    sys.path += [folder for folder in spec.import_path if folder not in sys.path]
    tempfile.tempdir = os.environ["TMPDIR"] = spec.temporary_folder
    prepare_engine(spec.placement)
    from triton_vllm_server.engine.vllm_engine import VllmEngine  # once the environment is ready

    return VllmEngine(spec.settings, spec.placement, stats, spec.server_folder)


def _exit_with_the_stub(connection: socket.socket) -> None:
    """A load keeps the event loop from noticing, perhaps for hours."""
    watch = select.poll()
    watch.register(connection, select.POLLRDHUP)
    watch.poll()
    time.sleep(GRACE_SECONDS)
    _exit()


def _exit() -> NoReturn:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "resource_tracker" not in " ".join(process.cmdline()):  # it clears up, and exits
                process.kill()
    os._exit(0)


class _ToStub(logging.Handler):
    def __init__(self, host: EngineHost) -> None:
        super().__init__()
        self._host, self._process = host, os.getpid()

    def emit(self, record: logging.LogRecord) -> None:
        if os.getpid() == self._process:
            self._host.log(record.levelno, self.format(record))
        else:  # the forked core has no way to the stub
            print(self.format(record), file=sys.stderr)

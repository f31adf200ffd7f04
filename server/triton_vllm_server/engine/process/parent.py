"""The warm parent: imports vLLM once, and forks a process for each engine of one Triton.

The imports take ten seconds and 900 MiB, which its children share. It never touches a GPU.
Engines outlive it, and the stubs start another.
"""

import contextlib
import gc
import os
import shutil
import signal
import socket
import sys
import threading
import time
from typing import NoReturn

import psutil

from triton_vllm_server.config.kernel_cache import compiling_kernels
from triton_vllm_server.config.server_folder import ServerFolder
from triton_vllm_server.engine.process.parent_link import python_command


def run_parent(triton: int, listening: int, lock: int, warm: int = 1) -> None:
    if warm and os.fork():  # it belongs to no one stub
        return
    os.ftruncate(lock, 0)
    os.write(lock, b"%d" % os.getpid())
    # Ctrl-C in a terminal reaches the whole group, but engines must finish their requests.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    stubs = set[psutil.Process]()
    threading.Thread(target=_exit_with, args=(ServerFolder.of(triton), stubs), daemon=True).start()
    if warm and (obstacle := _warm_up()):
        print(f"[triton-vllm] each engine will import vLLM itself: {obstacle}", file=sys.stderr)
        _become(python_command(__name__, "run_parent", triton, listening, lock, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel collects them
    with socket.socket(fileno=listening) as listener:
        while True:
            connection, _ = listener.accept()
            with contextlib.suppress(psutil.Error):
                peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)
                stubs.add(psutil.Process(peer))
            with connection:
                if os.fork() == 0:
                    listener.close()
                    os.close(lock)
                    _start_engine(connection.detach(), warm)


def _warm_up() -> str:
    """Import all that engines need. Return why forking would not be safe, if it would not."""
    try:
        from setproctitle import setproctitle  # type: ignore[import-not-found]

        from triton_vllm_server.engine.environment import set_defaults

        setproctitle("triton-vllm: warm parent")
        if os.environ.get("VLLM_WORKER_MULTIPROC_METHOD") == "spawn":
            return "VLLM_WORKER_MULTIPROC_METHOD is spawn"
        set_defaults()
        gc.disable()  # a collection now would only leave holes for the children to write in
        with compiling_kernels(sys.executable):
            from triton_vllm_server.engine import forking

            forking.preload()
        return forking.obstacle()
    except Exception as error:  # an engine meets it again, and has a stub to tell
        return f"{type(error).__name__}: {error}"
    finally:
        gc.freeze()  # or each child's first collection would copy every page
        gc.enable()


def _start_engine(descriptor: int, warm: int) -> NoReturn:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not warm:
        os.set_inheritable(descriptor, True)
        _become(python_command(f"{__package__}.main", "run_engine", descriptor))
    from triton_vllm_server.engine.process.main import run_engine

    run_engine(descriptor)


def _become(command: list[str]) -> NoReturn:
    os.execv(command[0], command)


def _exit_with(server: ServerFolder, stubs: set[psutil.Process]) -> None:
    with contextlib.suppress(psutil.Error):
        triton = psutil.Process(server.triton)
        while triton.is_running() and triton.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    # A stub that logs to a dead Triton waits for ever, and so cannot exit by itself.
    for process in (*stubs.copy(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            process.kill()
    shutil.rmtree(server.path, ignore_errors=True)
    os._exit(0)

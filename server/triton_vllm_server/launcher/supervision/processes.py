"""Child processes that cannot outlive the launcher, nor their own children them."""

import contextlib
import ctypes
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO

import psutil

from triton_vllm_server.launcher.supervision import reaper

_PR_SET_CHILD_SUBREAPER = 36
_MAX_LINE_BYTES = 1 << 16


class ProcessGroups:
    """Keeps the reaper told of the process groups that it must end if the launcher dies."""

    def __init__(self, workspace: Path) -> None:
        # Orphans come to us, so none stays a zombie where process 1 does not collect them.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._workspace = workspace
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        self._reaper = self._start_reaper()

    def add(self, process: subprocess.Popen[bytes]) -> None:
        self._children[process.pid] = process
        self._notify_reaper(f"+{process.pid}")

    def kill(self, process: subprocess.Popen[bytes]) -> None:
        reaper.kill_group(process.pid, self._workspace)
        process.poll()
        del self._children[process.pid]
        self._notify_reaper(f"-{process.pid}")
        self.poll()

    def poll(self) -> None:
        """Collect the orphans that have ended, and replace a reaper that was killed."""
        if self._reaper.poll() is not None:
            self._reaper = self._start_reaper()
            for group in self._children:
                self._notify_reaper(f"+{group}")
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            own = self._children.get(ended.si_pid)
            if ended.si_pid == self._reaper.pid:
                return
            if own is None or own.poll() is None:
                os.waitpid(ended.si_pid, 0)

    def kill_orphans(self) -> None:
        """End the orphans that had left their process group."""
        for child in psutil.Process().children():
            if child.pid != self._reaper.pid and child.pid not in self._children:
                with contextlib.suppress(ProcessLookupError):
                    if (group := os.getpgid(child.pid)) not in (*self._children, os.getpgrp()):
                        reaper.kill_group(group, self._workspace)
        self.poll()

    def close(self) -> None:
        self._reaper.communicate()

    def _start_reaper(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, "-I", "-S", reaper.__file__, self._workspace],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def _notify_reaper(self, line: str) -> None:
        assert self._reaper.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._reaper.stdin.write(f"{line}\n".encode())


class ChildProcess:
    """A program in a session of its own, so that Ctrl-C reaches only the launcher."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        groups: ProcessGroups,
        on_line: Callable[[str], None],
    ) -> None:
        self._groups = groups
        self._process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.info = psutil.Process(self._process.pid)
        groups.add(self._process)
        self._pump = threading.Thread(
            target=_pump, args=(self._process.stdout, on_line), daemon=True
        )
        self._pump.start()

    def exit_reason(self) -> str | None:
        status = self._process.poll()
        if status is None:
            return None
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def has_failed(self) -> bool:
        return self._process.poll() == 1

    def listening_ports(self) -> set[int]:
        """Those of this very process; an answer on a port could be another server's."""
        try:
            sockets = self.info.net_connections("tcp")
        except psutil.Error:
            return set()
        return {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        self._groups.kill(self._process)
        self._pump.join(timeout=2)


def _pump(output: IO[bytes], on_line: Callable[[str], None]) -> None:
    with output:
        while line := output.readline(_MAX_LINE_BYTES):
            # Of a progress bar that redraws itself, only the last state is kept.
            on_line(line.rstrip().rpartition(b"\r")[2].decode(errors="replace"))

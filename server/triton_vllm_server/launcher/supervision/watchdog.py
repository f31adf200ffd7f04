"""Judge whether a running Triton is well."""

import time

import psutil

from triton_vllm_server.launcher.options import Options
from triton_vllm_server.launcher.supervision.prober import Prober

_MAX_POLL_GAP = 2.0  # a longer gap between two looks means that the launcher itself was paused
_ZOMBIE_SECONDS = 2.0  # Triton collects a stub that it has unloaded well within this
_ZOMBIE_SECONDS_WHILE_LOADING = 30.0  # it takes longer over one whose load has failed


class Stubs:
    """Triton's Python processes. It neither restarts nor collects one that dies."""

    def __init__(self, triton: psutil.Process) -> None:
        self._triton = triton
        self._known: list[psutil.Process] = []
        self._dead_since: dict[int, float] = {}

    def refresh(self) -> None:
        """This reads every process on the machine, so it is done only when there is cause."""
        try:
            self._known = self._triton.children()
        except psutil.Error:
            self._known = []

    def any_running(self) -> bool:
        return any(_status(stub) not in (None, psutil.STATUS_ZOMBIE) for stub in self._known)

    def any_dead(self, *, while_loading: bool) -> bool:
        now = time.monotonic()
        patience = _ZOMBIE_SECONDS_WHILE_LOADING if while_loading else _ZOMBIE_SECONDS
        zombies = [stub.pid for stub in self._known if _status(stub) == psutil.STATUS_ZOMBIE]
        self._dead_since = {pid: self._dead_since.get(pid, now) for pid in zombies}
        return any(now - since >= patience for since in self._dead_since.values())


class Watchdog:
    """Looks at a Triton that has become ready."""

    def __init__(
        self, triton: psutil.Process, stubs: Stubs, prober: Prober, options: Options
    ) -> None:
        self._triton, self._stubs, self._prober, self._options = triton, stubs, prober, options
        self._heartbeats = prober.heartbeats
        self._silence = 0.0
        self._last_poll = time.monotonic()
        self._loaded = prober.loaded
        self._baseline = self._memory()

    def fault(self) -> str | None:
        """Why this Triton must be replaced, if it must."""
        self._note_silence()
        if self._loaded != self._prober.loaded:  # a new model may rightly take memory
            self._loaded, self._baseline = self._prober.loaded, self._memory()
            self._stubs.refresh()
        if self._silence > self._prober.interval + 1:
            self._stubs.refresh()
        if self._silence > self._options.probe_timeout:
            cause = f": {self._prober.problem}" if self._prober.problem else ""
            return f"did not answer a probe for {self._options.probe_timeout:g} s{cause}"
        limit = self._options.max_triton_growth
        if limit and self._memory() - self._baseline > limit * 2**30:
            return (
                f"grew by more than {limit:g} GiB (--max-triton-growth), most likely holding "
                "responses for a client that sends and does not read"
            )
        return None

    def _note_silence(self) -> None:
        now = time.monotonic()
        self._silence += min(now - self._last_poll, _MAX_POLL_GAP)
        self._last_poll = now
        if self._heartbeats != self._prober.heartbeats:
            self._heartbeats, self._silence = self._prober.heartbeats, 0.0

    def _memory(self) -> int:
        try:
            memory = self._triton.memory_info()
        except psutil.Error:
            return 0
        return int(memory.rss - memory.shared)


def _status(process: psutil.Process) -> str | None:
    try:
        return process.status()
    except psutil.Error:
        return None

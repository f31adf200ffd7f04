"""Judges whether a running Triton is well."""

import contextlib
import threading
import time

import psutil

from triton_vllm_server.launcher.options import Options
from triton_vllm_server.launcher.supervision.probe import (
    GrpcTarget,
    ModelKey,
    Probe,
    ProbeError,
    ProbeResult,
)

_MAX_POLL_GAP = 2.0  # a longer gap between two looks means that the launcher itself was paused
_ZOMBIE_SECONDS = 2.0  # Triton collects a stub that it has unloaded well within this
_ZOMBIE_SECONDS_WHILE_LOADING = 30.0  # it takes longer over one whose load has failed
_MAX_INTERVAL = 2.0


class HealthMonitor:
    """Probes round after round, in threads, so that the supervisor never waits on Triton."""

    def __init__(self, target: GrpcTarget, timeout: float) -> None:
        self.heartbeats = 0
        self.answers: dict[str, ProbeResult] | None = None  # of the last whole round
        self.loaded: list[ModelKey] = []
        self.problem = ""
        self.interval = min(_MAX_INTERVAL, timeout / 4)
        self._probe = Probe(target)
        self._wake = threading.Event()
        self._finished = threading.Event()
        for job in (self._ask_models, self._follow_queue):
            threading.Thread(target=job, daemon=True).start()

    def probe_now(self) -> None:
        self._wake.set()

    def finish(self) -> None:
        """Ask no more after this round."""
        self._finished.set()
        self._wake.set()

    def close(self) -> None:
        self.finish()
        self._probe.close()

    def _ask_models(self) -> None:
        while not self._finished.is_set():
            try:
                self.loaded = sorted(self._probe.loaded())
                answers = self._probe.statuses(self.loaded)
                errors = [each for each in answers.values() if isinstance(each, str)]
                self.problem, self.answers = errors[0] if errors else "", answers
                self.heartbeats += not errors
            except ProbeError as error:
                self.problem = str(error)
            self._wake.wait(self.interval)
            self._wake.clear()

    def _follow_queue(self) -> None:
        """A probe that is still behind other requests in a moving queue shows overload, not death.

        The queue is first in, first out. So the probe is still in it as long as the requests now
        leaving have waited about as long as the probe has.
        """
        before = None
        while not self._finished.wait(self.interval):
            in_flight = self._probe.in_flight
            if in_flight is None:
                before = None
                continue
            model, since = in_flight
            with contextlib.suppress(ProbeError):
                now = self._probe.loaded()
                if before and model in before and model in now:
                    left = now[model].requests - before[model].requests
                    waited = now[model].seconds - before[model].seconds
                    if left > 0 and waited / left > (time.monotonic() - since) / 2:
                        self.heartbeats += 1
                before = now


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
        self, triton: psutil.Process, stubs: Stubs, monitor: HealthMonitor, options: Options
    ) -> None:
        self._triton, self._stubs, self._monitor, self._options = triton, stubs, monitor, options
        self._heartbeats = monitor.heartbeats
        self._silence = 0.0
        self._last_poll = time.monotonic()
        self._loaded = monitor.loaded
        self._baseline = self._memory()

    def fault(self) -> str | None:
        """Why this Triton must be replaced, if it must."""
        self._note_silence()
        if self._loaded != self._monitor.loaded:  # a new model may rightly take memory
            self._loaded, self._baseline = self._monitor.loaded, self._memory()
            self._stubs.refresh()
        if self._silence > self._monitor.interval + 1:
            self._stubs.refresh()
        if self._silence > self._options.probe_timeout:
            cause = f": {self._monitor.problem}" if self._monitor.problem else ""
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
        if self._heartbeats != self._monitor.heartbeats:
            self._heartbeats, self._silence = self._monitor.heartbeats, 0.0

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

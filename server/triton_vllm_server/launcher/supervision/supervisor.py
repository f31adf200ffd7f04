"""Keep Triton and the gateway running until told to stop, then let their work finish."""

import signal
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from triton_vllm_protocol.backoff import backoff
from triton_vllm_server.launcher.console import LaunchError, notify_systemd, say
from triton_vllm_server.launcher.supervision.gateway import Gateway
from triton_vllm_server.launcher.supervision.processes import ProcessGroups
from triton_vllm_server.launcher.supervision.triton import Triton, TritonSpec

_TICK = 0.25
_STABLE_SECONDS = 120.0  # after serving for this long, a program's earlier faults are forgotten
_UNLOAD_SECONDS = 4.0
_FLUSH_SECONDS = 1.0
_LAST_WRITES_SECONDS = 25.0  # above the gateway's own limit

_Program = TypeVar("_Program", Triton, Gateway)


class Restarter(Generic[_Program]):
    """A program that is started again whenever it fails, with a growing backoff in a crash loop."""

    def __init__(self, start: Callable[[], _Program]) -> None:
        self._start: Callable[[], _Program] = start
        self.program: _Program | None = None
        self.has_served = False
        self._ready_since: float | None = None
        self._failures = 0
        self._next_start = 0.0

    @property
    def ready(self) -> bool:
        return self._ready_since is not None

    def poll(self) -> None:
        if self.program is None:
            if time.monotonic() >= self._next_start:
                self.program = self._start()
        elif fault := self.program.fault():
            self._replace(self.program, fault)
        elif self.program.ready and not self.ready:
            if self.has_served:
                say(f"{self.program.name} is serving again")
            self.has_served, self._ready_since = True, time.monotonic()

    def kill(self) -> None:
        program, self.program, self._ready_since = self.program, None, None
        if program:
            program.kill()

    def _replace(self, program: _Program, fault: str) -> None:
        ready_since = self._ready_since
        self.kill()
        if not self.has_served:  # the settings are at fault, and trying again would not help
            raise LaunchError(program.diagnosis(fault))
        if ready_since is not None and time.monotonic() - ready_since >= _STABLE_SECONDS:
            self._failures = 0
        if ready_since is None:
            say(program.diagnosis(fault))
        pause = backoff(self._failures, 1)
        say(f"{program.name} {fault}; restarting it " + (f"in {pause:g} s" if pause else "now"))
        self._next_start, self._failures = time.monotonic() + pause, self._failures + 1


class ProcessSupervisor:
    def __init__(
        self,
        config: TritonSpec,
        start_gateway: Callable[[], Gateway] | None,
        groups: ProcessGroups,
    ) -> None:
        self._config, self._groups = config, groups
        self._triton = Restarter(self._start_triton)
        self._gateway = Restarter(start_gateway) if start_gateway else None
        self._all: list[Restarter[Triton] | Restarter[Gateway]] = [self._triton]
        if self._gateway:
            self._all.append(self._gateway)
        self._signals = 0

    def run(self, announce: Callable[[list[str]], None]) -> None:
        """Serve until a signal comes. `announce` gets the models' names when all is first ready."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._count_signal)
        announced = False
        try:
            while not self._signals:
                for restarter in self._all:
                    restarter.poll()
                if self._triton.program:
                    self._triton.program.follow_repository()
                if not announced and self._triton.program and all(k.ready for k in self._all):
                    announced = True
                    announce(self._triton.program.models)
                self._groups.poll()
                time.sleep(_TICK)
            notify_systemd("STOPPING=1")
            if self._triton.program and self._triton.program.takes_requests:
                self._stop(self._triton.program)
            if self._gateway and self._gateway.ready and self._gateway.program:
                self._stop_gateway(self._gateway.program)
        finally:
            for restarter in self._all:
                restarter.kill()

    def _start_triton(self) -> Triton:
        is_restart = self._triton.has_served
        if is_restart and self._config.live:
            self._config.live.triton_ended()
        return Triton(self._config, self._groups, is_restart=is_restart)

    def _count_signal(self, number: int, frame: object) -> None:
        self._signals += 1

    def _stop(self, triton: Triton) -> None:
        timeout = self._config.options.drain_timeout
        deadline = time.monotonic() + timeout
        if not self._config.options.stop_on_stdin_eof:  # there, stopping is the parent's business
            say(f"stopping once open requests end, or in {timeout:g} s; signal again to stop now")
        if self._drain(triton, timeout):
            # Triton waits for the work of other backends itself, but also for any idle stream.
            left = deadline - time.monotonic() if triton.has_other_models else 0
            triton.terminate()
            self._wait(triton.has_unloaded, max(left, _UNLOAD_SECONDS))
            self._wait(triton.has_exited, _FLUSH_SECONDS)
        elif cut_off := triton.open_requests():
            say(f"open requests that were cut off: {cut_off}")

    def _stop_gateway(self, gateway: Gateway) -> None:
        """It has usage to write, also where the drain has run out of time."""
        if not self._config.workspace.drain_file.exists():
            gateway.terminate()
        if self._wait(gateway.has_exited, _LAST_WRITES_SECONDS) and gateway.has_failed():
            raise LaunchError("the gateway could not write all of its usage; see above.")

    def _drain(self, triton: Triton, timeout: float) -> bool:
        self._config.workspace.drain_file.touch()
        gateway = self._gateway.program if self._gateway else None
        if gateway:
            gateway.terminate()

        def is_drained() -> bool:
            return triton.open_requests() == 0 and (gateway is None or gateway.has_exited())

        self._wait(lambda: is_drained() or triton.fault() is not None, timeout)
        if fault := triton.fault():
            say(f"Triton {fault}")
        return is_drained() and not fault

    def _wait(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition():
            if self._signals > 1 or time.monotonic() >= deadline:
                return False
            time.sleep(0.1)
        return True

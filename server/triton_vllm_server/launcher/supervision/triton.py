"""One `tritonserver` process: its start, its health and its end."""

import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from triton_vllm_protocol.control import ModelStatus
from triton_vllm_server.launcher.command import exits_on_error
from triton_vllm_server.launcher.console import say
from triton_vllm_server.launcher.live.repository import LiveRepository
from triton_vllm_server.launcher.options import Options
from triton_vllm_server.launcher.supervision import reaper
from triton_vllm_server.launcher.supervision.log import TritonLog
from triton_vllm_server.launcher.supervision.probe import GrpcTarget
from triton_vllm_server.launcher.supervision.processes import ChildProcess, ProcessGroups
from triton_vllm_server.launcher.supervision.watchdog import HealthMonitor, Stubs, Watchdog
from triton_vllm_server.launcher.workspace import Workspace

_PROGRESS_SECONDS = 30
_FIRST_ANSWER_SECONDS = 30  # at least; a short --probe-timeout must not fail a slow start


@dataclass(frozen=True)
class TritonSpec:
    command: Sequence[str]
    environment: Mapping[str, str]
    ports: set[int]
    target: GrpcTarget
    workspace: Workspace
    options: Options
    live: LiveRepository | None


class Triton(ChildProcess):
    name = "Triton"

    def __init__(self, config: TritonSpec, groups: ProcessGroups, *, is_restart: bool) -> None:
        self._config = config
        # A bad model ends the first start. After that, its trouble is its own.
        self._needs_every_model = exits_on_error(config.options) and not (
            is_restart and config.live
        )
        command = [*config.command, *([] if self._needs_every_model else ["--exit-on-error=false"])]
        config.workspace.temporary.mkdir(exist_ok=True)
        config.workspace.http_socket.unlink(missing_ok=True)
        self._log = TritonLog(verbose=config.options.verbose)
        super().__init__(command, config.environment, groups, self._log.add)
        self._stubs = Stubs(self.info)
        self._monitor: HealthMonitor | None = None
        self._watchdog: Watchdog | None = None
        self._engines: list[tuple[str, str, int]] = []
        self._started = self._reported = self._listening_since = time.monotonic()

    @property
    def ready(self) -> bool:
        return self._watchdog is not None

    @property
    def takes_requests(self) -> bool:
        """It does from the moment that it listens, which is before a probe has seen it ready."""
        return self.ready or bool(self._config.ports & self.listening_ports())

    @property
    def models(self) -> list[str]:
        return sorted({name for name, _ in self._monitor.loaded}) if self._monitor else []

    @property
    def has_other_models(self) -> bool:
        """Whether some models are not on our backend, so that their work cannot be counted."""
        monitor = self._monitor
        return monitor is not None and len(monitor.loaded) > len(monitor.answers or ())

    def fault(self) -> str | None:
        if ending := self.exit_reason():
            return ending
        if self._needs_every_model and self._log.failures():
            return "could not load a model"
        live = self._config.live
        if self._stubs.any_dead(while_loading=live is not None and live.is_loading):
            return "lost a model's Python process (out of memory, perhaps)"
        fault = self._watchdog.fault() if self._watchdog else self._follow_start()
        self._note_new_engines()
        return fault

    def follow_repository(self) -> None:
        live = self._config.live
        # Until then, a failed load is told in the diagnosis.
        while (self.ready or not self._needs_every_model) and not self._log.loads.empty():
            model, cause = self._log.loads.get()
            if live:
                live.load_ended(model, cause)
            elif cause:
                say(f"{model} did not load: {cause}")
        if live and self.ready:
            live.follow()

    def diagnosis(self, fault: str) -> str:
        return self._log.diagnosis(fault)

    def open_requests(self) -> int | None:
        """What a draining Triton still has to finish; None until its models have noticed."""
        if self._monitor is None or self._monitor.answers is None:
            return None
        self._monitor.probe_now()
        statuses = self._statuses()
        if any(status.state != "draining" for status in statuses):
            return None
        return sum(max(status.open_requests, status.open_responses) for status in statuses)

    def terminate(self) -> None:
        self._stubs.refresh()
        if self._monitor:
            self._monitor.finish()
        super().terminate()

    def has_unloaded(self) -> bool:
        return not self._stubs.any_running()

    def kill(self) -> None:
        super().kill()
        self._groups.kill_orphans()
        if self._monitor:
            self._monitor.close()
        reaper.remove_shared_memory(self._config.workspace.folder)
        shutil.rmtree(self._config.workspace.temporary, ignore_errors=True)

    def _statuses(self) -> list[ModelStatus]:
        answers = (self._monitor and self._monitor.answers) or {}
        return [each for each in answers.values() if isinstance(each, ModelStatus)]

    def _note_new_engines(self) -> None:
        engines = [(each.name, each.state, each.engine_restarts) for each in self._statuses()]
        if engines != self._engines:
            self._engines = engines
            reaper.record_shared_memory(self.info.pid, self._config.workspace.folder)

    def _follow_start(self) -> str | None:
        """A download may take hours. The backend ends a load that makes no progress."""
        now, options = time.monotonic(), self._config.options
        self._stubs.refresh()
        if now - self._reported >= _PROGRESS_SECONDS:
            self._reported = now
            say(f"still loading after {now - self._started:.0f} s")
        if self._monitor is None:
            if self._config.ports <= self.listening_ports():  # Triton listens once it has loaded
                self._monitor = HealthMonitor(self._config.target, options.probe_timeout)
                self._listening_since = now
        elif self._monitor.answers is not None and not self._monitor.problem:
            self._watchdog = Watchdog(self.info, self._stubs, self._monitor, options)
            self._log.start_serving()
        elif now - self._listening_since > max(options.probe_timeout, _FIRST_ANSWER_SECONDS):
            return f"did not answer a probe ({self._monitor.problem or 'silence'})"
        return None

"""Probe a Triton round after round, in threads, so that the supervisor never waits on it."""

import contextlib
import threading
import time

from triton_vllm_server.launcher.supervision.probe import (
    GrpcTarget,
    ModelKey,
    Probe,
    ProbeError,
    ProbeResult,
)

_MAX_INTERVAL = 2.0


class Prober:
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

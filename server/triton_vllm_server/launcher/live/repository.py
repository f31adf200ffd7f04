"""Decides which state of each model's folder Triton is shown, and tells of those that fail."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from triton_vllm_protocol.backoff import backoff
from triton_vllm_server.config.load_faults import LoadFault, write_faults
from triton_vllm_server.launcher.console import say
from triton_vllm_server.launcher.live.folder import ModelFolder, scan_repository
from triton_vllm_server.launcher.live.mirror import Mirror, Snapshot

LOOK_SECONDS = 1.0
"""A change counts once two looks in a row find the same."""


@dataclass
class _Model:
    serving: Snapshot | None = None
    loading: Snapshot | None = None
    is_expected: bool = False  # it was there at the start, or has served
    cause: str = ""
    failed_with: ModelFolder | None = None
    retry_at: float = math.inf
    failures: int = 0  # in a row


class LiveRepository:
    def __init__(
        self, source: Path, mirror: Mirror, faults_file: Path, vet: Callable[[Snapshot], str]
    ) -> None:
        """`vet` gives the reason why Triton would refuse a snapshot's config, or nothing."""
        self._source, self._mirror, self._faults_file, self._vet = source, mirror, faults_file, vet
        self._models: defaultdict[str, _Model] = defaultdict(_Model)
        self._last_look = scan_repository(source)
        self._next_look = 0.0
        self._unreadable = ""
        for name, folder in self._last_look.items():
            self._models[name].is_expected = True
            if folder.fault:
                self._fail(name, folder, folder.fault)
            else:
                self._offer(name, mirror.snapshot(folder))

    @property
    def is_loading(self) -> bool:
        return any(model.loading for model in self._models.values())

    def follow(self) -> None:
        if time.monotonic() < self._next_look:
            return
        try:
            look = scan_repository(self._source)
        except OSError as error:
            if self._unreadable != str(error):
                say(f"the model repository cannot be read, so the models stay as they are: {error}")
            self._unreadable = str(error)
        else:
            for name in sorted({*look, *self._models}):
                if look.get(name) == self._last_look.get(name) and not self._models[name].loading:
                    self._update(name, look.get(name))
            self._last_look, self._unreadable = look, ""
        self._next_look = time.monotonic() + LOOK_SECONDS

    def load_ended(self, name: str, cause: str) -> None:
        """What Triton's log says of a load. `cause` is empty if it went well."""
        model = self._models.get(name)
        if model is None or model.loading is None:
            return
        snapshot, model.loading = model.loading, None
        if cause:
            self._mirror.show(name, model.serving)
            snapshot.delete()
            self._fail(name, snapshot.source, cause)
        else:
            self._accept(name, snapshot)

    def triton_ended(self) -> None:
        """The next one starts with what has served. A load under way may have been the cause."""
        for name, model in self._models.items():
            if model.loading and (model.serving or not model.is_expected):
                self.load_ended(name, "Triton ended meanwhile; change any of its files to retry")
            if model.serving and not model.serving.source.steps:
                model.loading, model.serving = model.serving, None

    def _update(self, name: str, folder: ModelFolder | None) -> None:
        model = self._models[name]
        if folder is None:
            self._remove(name)
        elif model.serving and not folder.needs_reload_since(model.serving.source):
            model.cause, model.failed_with = "", None
        elif missing := folder.steps - self._last_look.keys():
            self._fail(name, None, f"the repository lacks its step {min(missing)!r}")
        elif folder != model.failed_with or time.monotonic() >= model.retry_at:
            self._try(name, folder)

    def _try(self, name: str, folder: ModelFolder) -> None:
        if folder.fault:
            return self._fail(name, folder, folder.fault)
        try:
            snapshot = self._mirror.snapshot(folder)
        except OSError as error:
            return self._fail(name, folder, str(error))
        if cause := self._vet(snapshot):
            snapshot.delete()
            return self._fail(name, folder, cause)
        if not self._models[name].cause:
            say(f"loading {name}")
        return self._offer(name, snapshot)

    def _offer(self, name: str, snapshot: Snapshot) -> None:
        self._mirror.show(name, snapshot)
        if snapshot.source.steps:  # an ensemble has no load of its own, but waits for its steps'
            self._accept(name, snapshot)
        else:
            self._models[name].loading = snapshot

    def _accept(self, name: str, snapshot: Snapshot) -> None:
        model = self._models[name]
        if model.serving:
            model.serving.delete()
        if self._next_look:  # before the first look, the ready line tells
            say(f"{name} is loaded")
        model.serving, model.is_expected = snapshot, True
        model.retry_at, model.failures = math.inf, 0
        self._write_faults()

    def _remove(self, name: str) -> None:
        if serving := self._models.pop(name).serving:
            self._mirror.show(name, None)
            serving.delete()
            say(f"{name} has been removed; its open requests will finish")
        self._write_faults()

    def _fail(self, name: str, folder: ModelFolder | None, cause: str) -> None:
        model = self._models[name]
        if cause != model.cause:
            say(f"{name} {'serves as before' if model.serving else 'did not load'}: {cause}")
        model.cause, model.failed_with = cause, folder
        if model.is_expected and not model.serving:  # the cause may lie outside its files, and pass
            model.failures += 1
            model.retry_at = time.monotonic() + backoff(model.failures, 2)
        self._write_faults()

    def _write_faults(self) -> None:
        faults = {
            name: LoadFault(model.cause, model.is_expected)
            for name, model in self._models.items()
            if model.cause and not model.serving
        }
        write_faults(self._faults_file, faults)

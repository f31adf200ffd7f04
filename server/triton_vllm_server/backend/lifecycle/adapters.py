"""Keeps the engine's adapters in step with `multi_lora.json`, without harm to running requests."""

import asyncio
import itertools
import logging
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from triton_vllm_protocol.errors import FailedPreconditionError, NotFoundError
from triton_vllm_protocol.values import brief
from triton_vllm_server.config.adapter_files import TABLE, Source, copy_adapter, read_sources
from triton_vllm_server.config.settings import Settings, SettingsError
from triton_vllm_server.engine.interface import Adapter, Engine

_log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_MAX_INTERRUPTED_LOADS = 2
_MAX_NAMES_IN_ERROR = 50
_LORA_IS_OFF = 'adapters are off for this model: set "enable_lora": true in model.json and reload'


class Adapters:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._copies = tempfile.TemporaryDirectory(prefix="triton-vllm-adapters-")
        self._ids = itertools.count(1)
        self._sources: dict[str, Source] = {}  # as last acted on
        self._loaded: dict[str, Adapter] = {}
        self._broken: dict[str, str] = {}  # the cause, by name
        self._retired: list[Adapter] = []  # replaced or removed, perhaps still in use
        self._users: Counter[Adapter] = Counter()
        self._unanswered_loads: Counter[Source] = Counter()
        self._table_fault = ""

    def names(self) -> tuple[str, ...]:
        return tuple(sorted(self._loaded))

    def broken_names(self) -> tuple[str, ...]:
        return tuple(sorted(self._broken))

    def acquire(self, name: str | None) -> Adapter | None:
        """None names the default adapter, and "" the base model. Pair with `release`."""
        if name is None:
            name = self._settings.default_lora
        if not name:
            return None
        if name in self._broken:
            cause = self._broken[name]
            raise FailedPreconditionError(f"the adapter {brief(name)} cannot be used: {cause}")
        if name not in self._loaded:
            known = ", ".join(map(brief, self.names()[:_MAX_NAMES_IN_ERROR])) or "none"
            fault = f"; {self._table_fault}" if self._table_fault else ""
            raise NotFoundError(f"lora_name {brief(name)} is unknown; adapters: {known}{fault}")
        adapter = self._loaded[name]
        self._users[adapter] += 1
        return adapter

    def release(self, adapter: Adapter | None) -> None:
        if adapter:
            self._users[adapter] -= 1

    async def load_all(self, engine: Engine) -> None:
        """Give a new engine what the last one had, then what has changed since."""
        for name, adapter in list(self._loaded.items()):
            try:
                await engine.load_adapter(adapter)
            except Exception:
                self._drop(name)  # the refresh tries it afresh, and keeps the cause
        await self._refresh(engine)

    async def watch(self, engine: Engine) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                await self._refresh(engine)
                await self._unload_retired(engine)
            except Exception:
                _log.exception("the adapters could not be refreshed")

    def close(self) -> None:
        self._copies.cleanup()

    async def _refresh(self, engine: Engine) -> None:
        try:
            sources = await asyncio.to_thread(read_sources, self._settings)
        except SettingsError as error:  # most likely half written
            if self._table_fault != str(error):
                _log.warning("%s; the adapters stay as they are", error)
            self._table_fault = str(error)
            return
        self._table_fault = ""
        for name in self._sources.keys() - sources.keys():
            self._drop(name)
            _log.info("adapter %r left %s", name, TABLE)
        for name, source in sources.items():
            if self._sources.get(name) != source:
                await self._replace(engine, name, source)

    async def _replace(self, engine: Engine, name: str, source: Source) -> None:
        number = next(self._ids)
        copy = Path(self._copies.name) / str(number)
        try:
            adapter = await self._load(engine, name, source, number, copy)
        except Exception as error:
            shutil.rmtree(copy, ignore_errors=True)
            if engine.cause_of_death():
                return  # the next engine tries again
            self._drop(name)
            self._broken[name] = str(error).replace(str(copy), name)
            _log.warning("adapter %r cannot be used: %r", name, self._broken[name])
        else:
            self._drop(name)
            self._loaded[name] = adapter
            _log.info("adapter %r is loaded", name)
        self._sources[name] = source
        del self._unanswered_loads[source]

    async def _load(
        self, engine: Engine, name: str, source: Source, number: int, copy: Path
    ) -> Adapter:
        if not engine.facts.takes_adapters:
            raise SettingsError(_LORA_IS_OFF)
        if self._unanswered_loads[source] >= _MAX_INTERRUPTED_LOADS:
            raise SettingsError("the engine failed each time that it loaded this adapter")
        limit = self._settings.max_lora_bytes
        origin = await asyncio.to_thread(copy_adapter, source, copy, limit)
        adapter = Adapter(name, number, copy, origin)
        self._unanswered_loads[source] += 1
        await engine.load_adapter(adapter)
        return adapter

    def _drop(self, name: str) -> None:
        self._sources.pop(name, None)
        self._broken.pop(name, None)
        if adapter := self._loaded.pop(name, None):
            self._retired.append(adapter)

    async def _unload_retired(self, engine: Engine) -> None:
        for adapter in [each for each in self._retired if not self._users[each]]:
            await engine.unload_adapter(adapter)
            self._retired.remove(adapter)
            del self._users[adapter]
            shutil.rmtree(adapter.folder, ignore_errors=True)

"""Keeps the engine's adapters in step with `multi_lora.json`, without harm to running requests."""

import asyncio
import contextlib
import itertools
import logging
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from triton_vllm_protocol.errors import FailedPreconditionError, NotFoundError
from triton_vllm_protocol.values import brief
from triton_vllm_server.config.adapter_files import TABLE, Source, copy_adapter, read_sources
from triton_vllm_server.config.settings import Settings, SettingsError
from triton_vllm_server.engine.interface import Adapter, Engine, EngineFacts

_log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
_MAX_INTERRUPTED_LOADS = 2
_MAX_NAMES_IN_ERROR = 50
_LORA_IS_OFF = 'adapters are off for this model: set "enable_lora": true in model.json'


class Adapters:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._copies = tempfile.TemporaryDirectory(prefix="triton-vllm-adapters-")
        self._ids = itertools.count(1)
        self._sources: dict[str, Source] = {}  # as last acted on
        self._loaded: dict[str, Adapter] = {}
        self._broken: dict[str, str] = {}  # the cause, by name
        self._retired: list[Adapter] = []  # replaced or removed, perhaps still in use
        self._users: Counter[Adapter | None] = Counter()
        self._unanswered_loads: Counter[Source] = Counter()
        self._table_fault = ""

    def names(self) -> tuple[str, ...]:
        return tuple(sorted(self._loaded))

    def broken_names(self) -> tuple[str, ...]:
        return tuple(sorted(self._broken))

    def find(self, name: str | None) -> Adapter | None:
        """None names the default adapter, and "" the base model."""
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
        return self._loaded[name]

    @contextlib.contextmanager
    def use(self, name: str | None) -> Iterator[Adapter | None]:
        adapter = self.find(name)
        self._users[adapter] += 1
        try:
            yield adapter
        finally:
            self._users[adapter] -= 1

    async def load_all(self, engine: Engine, facts: EngineFacts) -> None:
        """Give a new engine what the last one had, then what has changed since."""
        for name, adapter in list(self._loaded.items()):
            source = self._sources[name]
            try:
                await self._give(engine, adapter, source)
                del self._unanswered_loads[source]
            except Exception:
                if engine.cause_of_death():
                    raise
                self._drop(name)  # the refresh tries it afresh, and keeps the cause
        await self.refresh(engine, facts)

    async def watch(self, engine: Engine | None, facts: EngineFacts) -> None:
        """Without an engine, adapters are only copied and listed."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                await self.refresh(engine, facts)
                await self._unload_retired(engine)
            except Exception:
                _log.exception("the adapters could not be refreshed")

    def close(self) -> None:
        self._copies.cleanup()

    async def refresh(self, engine: Engine | None, facts: EngineFacts) -> None:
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
                await self._replace(engine, facts, name, source)

    async def _replace(
        self, engine: Engine | None, facts: EngineFacts, name: str, source: Source
    ) -> None:
        number = next(self._ids)
        copy = Path(self._copies.name) / str(number)
        try:
            if not facts.takes_adapters:
                raise SettingsError(_LORA_IS_OFF)
            limit = self._settings.max_lora_bytes
            origin = await asyncio.to_thread(copy_adapter, source, copy, limit)
            adapter = Adapter(name, number, copy, origin)
            if engine:
                await self._give(engine, adapter, source)
        except Exception as error:
            shutil.rmtree(copy, ignore_errors=True)
            if engine and engine.cause_of_death():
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

    async def _give(self, engine: Engine, adapter: Adapter, source: Source) -> None:
        if self._unanswered_loads[source] >= _MAX_INTERRUPTED_LOADS:
            raise SettingsError("the engine failed each time that it loaded this adapter")
        self._unanswered_loads[source] += 1
        await engine.load_adapter(adapter)

    def _drop(self, name: str) -> None:
        self._sources.pop(name, None)
        self._broken.pop(name, None)
        if adapter := self._loaded.pop(name, None):
            self._retired.append(adapter)

    async def _unload_retired(self, engine: Engine | None) -> None:
        for adapter in [each for each in self._retired if not self._users[each]]:
            if engine:
                await engine.unload_adapter(adapter)
            self._retired.remove(adapter)
            del self._users[adapter]
            shutil.rmtree(adapter.folder, ignore_errors=True)

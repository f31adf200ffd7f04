"""Keeps the engine's adapters in step with `multi_lora.json`, without harm to running requests.

A change that fails leaves the last good weights serving under their name.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from triton_vllm_protocol.errors import FailedPreconditionError, NotFoundError
from triton_vllm_protocol.uploads import ON_TRIAL
from triton_vllm_protocol.values import boolean, brief
from triton_vllm_server.config.adapter_files import TABLE, Source, copy_adapter, read_sources
from triton_vllm_server.config.peft_config import LORA_RANKS
from triton_vllm_server.config.settings import Settings, SettingsError
from triton_vllm_server.engine.interface import Adapter, Engine, EngineFacts

_log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
_MAX_INTERRUPTED_LOADS = 2
_MAX_NAMES_IN_ERROR = 50


@dataclass
class _Entry:
    """What is behind one name."""

    source: Source | None = None  # its files, as last acted on
    serving: Adapter | None = None
    proven: Adapter | None = None  # the last that an engine took; it differs only during sleep
    fault: str = ""  # why its files as they stand do not serve
    awaits_engine: bool = False  # they need one with room for a higher rank


class Adapters:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._copies = tempfile.TemporaryDirectory(prefix="triton-vllm-adapters-")
        self._ids = itertools.count(1)
        self._entries: dict[str, _Entry] = {}
        self._retired: list[Adapter] = []  # replaced or removed, perhaps still in use
        self._users: Counter[Adapter | None] = Counter()
        self._unanswered_loads: Counter[Source] = Counter()
        self._table_was_there = False
        self.table_fault = ""

    def names(self) -> tuple[str, ...]:
        return tuple(sorted(n for n, e in self._entries.items() if e.serving or e.awaits_engine))

    def broken_names(self) -> tuple[str, ...]:
        return tuple(sorted(self.faults().keys() - self.names()))

    def faults(self) -> dict[str, str]:
        return {name: entry.fault for name, entry in self._entries.items() if entry.fault}

    def uploads(self) -> dict[str, str]:
        """The versions that have been loaded, or refused."""
        return {
            name: folder.name
            for name, entry in self._entries.items()
            if entry.source and (folder := entry.source.folder) and not entry.awaits_engine
            if folder.parent == self._settings.uploads
        }

    def serving(self) -> list[Adapter]:
        return [entry.serving for entry in self._entries.values() if entry.serving]

    @property
    def highest_rank(self) -> int:
        held = (each for e in self._entries.values() for each in (e.serving, e.proven) if each)
        return max((adapter.rank for adapter in held), default=0)

    @property
    def need_larger_engine(self) -> bool:
        return any(entry.awaits_engine for entry in self._entries.values())

    def is_on_its_way(self, name: str | None) -> bool:
        entry = self._entries.get(self._meant_by(name))
        return entry is not None and entry.awaits_engine and entry.serving is None

    def find(self, name: str | None) -> Adapter | None:
        """None names the default adapter, and "" the base model."""
        if not (name := self._meant_by(name)):
            return None
        entry = self._entries.get(name, _Entry())
        if entry.serving or entry.awaits_engine:
            return entry.serving
        if entry.fault:
            raise FailedPreconditionError(
                f"the adapter {brief(name)} cannot be used: {entry.fault}"
            )
        listed = [name for name in self.names() if not name.startswith(ON_TRIAL)]
        known = ", ".join(map(brief, listed[:_MAX_NAMES_IN_ERROR])) or "none"
        fault = f"; {self.table_fault}" if self.table_fault else ""
        raise NotFoundError(f"lora_name {brief(name)} is unknown; adapters: {known}{fault}")

    @contextlib.contextmanager
    def use(self, name: str | None) -> Iterator[Adapter | None]:
        """Not while it `is_on_its_way`."""
        adapter = self.find(name)
        self._users[adapter] += 1
        try:
            yield adapter
        finally:
            self._users[adapter] -= 1

    def inherit(self, earlier: "Adapters") -> None:
        """Take over the weights that serve on though their files have changed."""
        self._unanswered_loads = earlier._unanswered_loads.copy()
        for name, entry in earlier._entries.items():
            if entry.proven and (entry.fault or entry.awaits_engine or earlier.table_fault):
                copy = self._folder(number := next(self._ids))
                shutil.copytree(entry.proven.folder, copy, copy_function=os.link)
                adapter = replace(entry.proven, id=number, folder=copy)
                self._entries[name] = _Entry(None, adapter, adapter)

    def give_up_growing(self, cause: str) -> None:
        for name, entry in self._entries.items():
            if entry.awaits_engine:
                entry.awaits_engine = False
                self._fail(name, entry, f"no engine with room for it could be built: {cause}")

    async def load_all(self, engine: Engine, facts: EngineFacts) -> None:
        """Give a new engine what the last one had, then what has changed since."""
        for entry in self._entries.values():
            for adapter in dict.fromkeys(filter(None, (entry.serving, entry.proven))):
                try:
                    await self._give(engine, adapter)
                    self._hold(entry, adapter, adapter)
                    break
                except Exception:
                    if engine.cause_of_death():
                        raise
                    entry.source = None  # the refresh tries it afresh, and keeps the cause
            else:
                self._hold(entry, None, None)
            if entry.awaits_engine:
                entry.source = None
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
            sources = await asyncio.to_thread(self._look)
        except SettingsError as error:  # most likely half written
            if self.table_fault != str(error):
                _log.warning("%s; the adapters stay as they are", error)
            self.table_fault = str(error)
            return
        self.table_fault = ""
        if sources is None:
            return
        for name in self._entries.keys() - sources.keys():
            self._hold(self._entries.pop(name), None, None)
            _log.info("adapter %r is removed", name)
        for name, source in sources.items():
            if (entry := self._entries.setdefault(name, _Entry())).source != source:
                await self._replace(engine, facts, name, entry, source)

    def _look(self) -> dict[str, Source] | None:
        """None while the version's whole folder may be going: another version then takes over."""
        folder, sources = self._settings.folder, read_sources(self._settings)
        was_there, self._table_was_there = self._table_was_there, (folder / TABLE).exists()
        has_just_gone = was_there and not self._table_was_there
        return None if has_just_gone or not (folder / "model.json").exists() else sources

    async def _replace(
        self, engine: Engine | None, facts: EngineFacts, name: str, entry: _Entry, source: Source
    ) -> None:
        copy = self._folder(number := next(self._ids))
        try:
            files = await asyncio.to_thread(
                copy_adapter, source, copy, self._settings.max_lora_bytes
            )
            adapter = Adapter(name, number, copy, source, *files)
            self._check_allowed(adapter)
            is_too_large = not facts.takes_adapters or adapter.rank > facts.max_lora_rank
            if engine and not is_too_large:
                await self._give(engine, adapter)
        except Exception as error:
            shutil.rmtree(copy, ignore_errors=True)
            if engine and engine.cause_of_death():
                return  # the next engine tries again
            entry.awaits_engine = False
            self._fail(name, entry, str(error).replace(str(copy), name))
        else:
            entry.fault, entry.awaits_engine = "", bool(engine and is_too_large)
            if entry.awaits_engine:
                shutil.rmtree(copy, ignore_errors=True)
                _log.info("adapter %r has rank %d, so a new engine loads", name, adapter.rank)
            else:
                self._hold(entry, adapter, adapter if engine else entry.proven)
                _log.info("adapter %r %s", name, "is loaded" if engine else "will load at the wake")
        entry.source = source

    def _check_allowed(self, adapter: Adapter) -> None:
        """What model.json sets holds for every engine."""
        given = self._settings.engine_args
        if not boolean("enable_lora", given.get("enable_lora", True)):
            raise SettingsError(
                'adapters are off for this model: model.json has "enable_lora": false'
            )
        if adapter.rank > (most := int(given.get("max_lora_rank", LORA_RANKS[-1]))):
            raise SettingsError(f"its rank is {adapter.rank}, where max_lora_rank is {most}")

    async def _give(self, engine: Engine, adapter: Adapter) -> None:
        files = adapter.files
        if self._unanswered_loads[files] >= _MAX_INTERRUPTED_LOADS:
            raise SettingsError("the engine failed each time that it loaded this adapter")
        self._unanswered_loads[files] += 1
        try:
            await engine.load_adapter(adapter)
        except SettingsError:  # a refusal is an answer too
            del self._unanswered_loads[files]
            raise
        del self._unanswered_loads[files]

    def _fail(self, name: str, entry: _Entry, cause: str) -> None:
        entry.fault = cause
        outcome = "serves as before" if entry.serving else "cannot be used"
        _log.warning("adapter %r %s: %r", name, outcome, cause)

    def _hold(self, entry: _Entry, serving: Adapter | None, proven: Adapter | None) -> None:
        self._retired += filter(None, {entry.serving, entry.proven} - {serving, proven})
        entry.serving, entry.proven = serving, proven

    def _meant_by(self, name: str | None) -> str:
        return (self._settings.default_lora or "") if name is None else name

    def _folder(self, number: int) -> Path:
        return Path(self._copies.name) / str(number)

    async def _unload_retired(self, engine: Engine | None) -> None:
        for adapter in [each for each in self._retired if not self._users[each]]:
            if engine:
                await engine.unload_adapter(adapter)
            self._retired.remove(adapter)
            del self._users[adapter]
            shutil.rmtree(adapter.folder, ignore_errors=True)

"""Replaces an engine that `model.json` or an adapter has outgrown, and fails no request in that."""

import asyncio
import logging
from collections.abc import Callable
from typing import Final

from triton_vllm_server.backend.lifecycle.supervisor import Supervisor, explain
from triton_vllm_server.config.adapter_files import on_its_base_model
from triton_vllm_server.config.files import files_in
from triton_vllm_server.config.settings import Settings, read_settings

_log = logging.getLogger(__name__)
_LOOKS_UNTIL_REMOVED: Final = 3  # a folder that is being replaced is gone for a moment


class Revisions:
    def __init__(self, settings: Settings, supervise: Callable[[Settings], Supervisor]) -> None:
        self.current = supervise(settings)
        self.fault = ""  # why the file as it stands is not what serves
        self._supervise = supervise
        self._folder = settings.folder
        self._failed_with: object = None
        self._looks_missing = 0
        self._retiring: dict[asyncio.Task[None], Supervisor] = {}

    @property
    def is_removed(self) -> bool:
        return self._looks_missing >= _LOOKS_UNTIL_REMOVED

    async def start(self) -> None:
        await self.current.describe()
        # Triton unloads a model only once its successor has loaded, and both may not fit.
        is_awake = not self.current.settings.on_demand and self.current.has_room()
        await self.current.start(awake=is_awake)

    async def stop(self) -> None:
        supervisors = [self.current, *self._retiring.values()]
        for task in self._retiring:
            task.cancel()
        for supervisor in supervisors:
            await supervisor.stop()

    async def follow(self, *, is_there: bool, is_idle: bool) -> None:
        """Take one look at the model's folder, and act on it."""
        if not is_there:
            self._looks_missing += 1
            # An idle client stream keeps Triton from unloading the model, but not its memory.
            if self._looks_missing > _LOOKS_UNTIL_REMOVED and is_idle:
                await self.current.suspend()
            return
        self._looks_missing = 0
        self.current.resume()
        if not self._folder.is_dir():  # `llm-server` is about to notice
            return
        files = await asyncio.to_thread(files_in, self._folder) if self.fault else None
        if self.fault and files == self._failed_with:
            return
        own = self.current.settings
        try:
            if (given := read_settings(self._folder, own.uploads)) == own:
                self.fault = ""
                return
            if (settings := await asyncio.to_thread(on_its_base_model, given)) != own:
                await self._switch_to(settings)
                _log.info("the changed model.json is in effect")
        except Exception as error:
            fault = f"model.json is not applied, and the model serves as before: {explain(error)}"
            if fault != self.fault:
                _log.error("%s", fault)
            # The cause may be weights that are still being copied, so any change is another try.
            self.fault, self._failed_with = fault, files
        else:
            self.fault = ""

    async def make_room_for_adapters(self) -> None:
        if (old := self.current).is_serving and old.adapters.need_larger_engine:
            try:
                await self._switch_to(old.settings)
            except Exception as error:
                old.adapters.give_up_growing(explain(error))

    async def _switch_to(self, settings: Settings) -> None:
        old, new = self.current, self._supervise(settings)
        try:
            if settings.engine_args["model"] == old.settings.engine_args["model"]:
                new.adapters.inherit(old.adapters)
            await new.describe()
            if not new.has_room():
                await old.suspend()
            await new.start(awake=True)  # on demand too: a fault may show only as it loads
        except BaseException:
            await new.stop()
            old.resume()
            raise
        self.current = new
        old.release_waiters()
        task = asyncio.create_task(_retire(old))
        self._retiring[task] = old
        task.add_done_callback(self._retiring.pop)


async def _retire(supervisor: Supervisor) -> None:
    await supervisor.suspend()
    await supervisor.stop()

"""The `/admin` routes for adapters."""

import asyncio
import itertools
import re
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any, Final

from starlette.datastructures import UploadFile

from triton_vllm_gateway.admin import adapters
from triton_vllm_gateway.admin.adapters import Version
from triton_vllm_gateway.admin.routes import AdminApi
from triton_vllm_gateway.http.body import read_form, read_parts
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.routing import Operation
from triton_vllm_gateway.store.database import DatabaseAwayError
from triton_vllm_gateway.store.tables import Owner
from triton_vllm_protocol.control import ModelStatus
from triton_vllm_protocol.dialects.errors import HttpRefusal
from triton_vllm_protocol.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    UnavailableError,
)
from triton_vllm_protocol.uploads import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    ADAPTER_WEIGHTS,
    ON_TRIAL,
    PIECE_BYTES,
    Wanted,
)
from triton_vllm_protocol.values import brief, refusal, suggest

MAX_UPLOAD_BYTES: Final = 4 << 30
MAX_TEXT_BYTES: Final = 16 << 20  # of each file but the weights
_NAME: Final = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")
_TOKENIZER_FILES: Final = {
    *("tokenizer.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt"),
}
"""Trainers save these beside an adapter. The base model's own are used, so they are not kept."""


class AdaptersApi(AdminApi):
    def operations(self) -> list[Operation]:
        about = "Add a version: a form with each of its files as file. Each of these takes ?model"
        return self._operations(
            [("POST", "/adapters/{name}", self._add, about)], uploads=True
        ) + self._operations(
            [
                (
                    "GET",
                    "/adapters",
                    self._list,
                    "The uploaded adapters, and the replicas that have them",
                ),
                (
                    "POST",
                    "/adapters/{name}/rollback",
                    self._roll_back,
                    "Serve its previous version",
                ),
                ("DELETE", "/adapters/{name}", self._remove, "Remove it, with all its versions"),
            ]
        )

    async def _list(self, request: ApiRequest) -> Any:
        await self._owner(request)
        await self.publisher.follow_database()
        serving = (
            each for each in adapters.newest(self.publisher.versions()) if each.state == "good"
        )
        return {
            "data": await asyncio.gather(
                *map(self._describe, sorted(serving, key=lambda v: v.name))
            )
        }

    async def _add(self, request: ApiRequest) -> Any:
        name, owner = _name(request), await self._owner(request)
        await self.catalog.refresh()
        model = await self._model(request, name, is_new=True)
        _check_size(int(request.headers.get("content-length", 0)))
        most = len(ADAPTER_FILES) + len(_TOKENIZER_FILES)
        async with read_form(request, _limited(request), PIECE_BYTES, most) as (form, _):
            files = _kept_files(form.getlist("file"))
            sizes = {file: upload.size or 0 for file, upload in files.items()}
            new = await self.database.write(
                adapters.begin, request.key.name, owner, model, name, sizes
            )
            try:
                await self._store(new, files)
                await self._try(new)
                new = await self.database.write(adapters.promote, owner, new)
            except BaseException:
                with suppress(DatabaseAwayError):  # then it is swept
                    await self.database.write(adapters.discard, new)
                raise
        return await self._once_it_serves(new)

    async def _roll_back(self, request: ApiRequest) -> Any:
        return await self._once_it_serves(
            await self.database.write(adapters.roll_back, *await self._which(request))
        )

    async def _remove(self, request: ApiRequest) -> Any:
        await self.database.write(adapters.remove, *await self._which(request))
        await self._spread()
        return {"name": _name(request), "deleted": True}

    async def _which(self, request: ApiRequest) -> tuple[str, Owner, str, str]:
        name, owner = _name(request), await self._owner(request)
        return request.key.name, owner, await self._model(request, name, is_new=False), name

    async def _model(self, request: ApiRequest, name: str, *, is_new: bool) -> str:
        """The one that is named, or that has this adapter, or that alone could have it."""
        await self.publisher.follow_database()
        holders = {
            v.model for v in self.publisher.versions() if v.name == name and v.state == "good"
        }
        served = {each.name: each for each in self.catalog.models if not each.pipeline_inputs}
        writers = {model for model, status in served.items() if status.task == "generate"}
        named = request.query_params.get("model")
        if not (holders or is_new):
            raise NotFoundError(f"no adapter {brief(name)} has been uploaded")
        model, *others = [named] if named else sorted(holders or writers or served or [""])
        if others:
            raise InvalidArgumentError(f"name its model: {', '.join([model, *others])}")
        if is_new and model not in served:
            raise NotFoundError(f"there is no model {brief(model)}{suggest(model, served)}")
        if is_new and _has_own(served[model], name):
            raise InvalidArgumentError(
                f"the server's own files give {model!r} an adapter {name!r}; choose another name"
            )
        return model

    async def _store(self, new: Version, files: dict[str, UploadFile]) -> None:
        for name, file in files.items():
            numbers = itertools.count()
            while data := await file.read(PIECE_BYTES):
                await self.database.write(
                    adapters.append, new.id, Wanted(name, next(numbers)), data
                )

    async def _try(self, new: Version) -> None:
        """On the replicas themselves, under a name that no caller knows."""
        await self.database.write(adapters.put_on_trial, new)
        await self.publisher.follow_database()
        (on_trial,) = (each for each in self.publisher.versions() if each.id == new.id)
        try:
            statuses = await self.publisher.until_taken(on_trial, name := ON_TRIAL + new.id)
        except FailedPreconditionError as error:
            raise HttpRefusal(502, error.message) from None
        if not statuses:
            raise UnavailableError(f"no replica of {new.model!r} serves, so none can check it")
        try:
            for cause in filter(None, (each.adapter_faults.get(name) for each in statuses)):
                raise FailedPreconditionError(f"the adapter {name!r} cannot be used: {cause}")
            # A model that sleeps has not looked at the weights yet.
            await self.client.tokenize("a", model=new.model, lora=name, awaits_adapter=True)
        except FailedPreconditionError as error:
            raise InvalidArgumentError(error.message.replace(name, new.name)) from None

    async def _once_it_serves(self, version: Version) -> Any:
        await self._spread()
        with suppress(FailedPreconditionError):  # the reply has each replica's fault
            for stored in self.publisher.versions(version.model):
                if stored.id == version.id:
                    await self.publisher.until_taken(stored, version.name)
        await self.catalog.state()  # for its new fingerprint
        return await self._describe(version)

    async def _describe(self, version: Version) -> dict[str, Any]:
        def state(replica: str, status: ModelStatus | None) -> str:
            if status is None:
                return "unreachable"
            if status.uploads.get(version.name) == version.id:
                return status.adapter_faults.get(version.name, "serving")
            fault = self.publisher.faults.get((version.model, replica))
            return fault.message if fault else "loading"

        replicas = await self.client.replicas(version.model)
        history = (v for v in self.publisher.versions(version.model) if v.name == version.name)
        return {
            "name": version.name,
            "model": version.model,
            "version": version.number,
            "kept_versions": [each.number for each in history if each.state == "good"],
            "bytes": sum(version.sizes.values()),
            "added_by": version.key,
            "added_at": version.changed_at,
            "replicas": {replica: state(replica, status) for replica, status in replicas.items()},
        }


def _name(request: ApiRequest) -> str:
    if not _NAME.fullmatch(name := str(request.path_params["name"])):
        raise refusal("name", "up to 100 letters, digits, dots, dashes and underscores", name)
    return name


def _has_own(status: ModelStatus, name: str) -> bool:
    return name in status.adapters + status.broken_adapters and name not in status.uploads


def _kept_files(parts: list[UploadFile | str]) -> dict[str, UploadFile]:
    files: dict[str, UploadFile] = {}
    for part in parts:
        if isinstance(part, str):
            raise InvalidArgumentError("each file must be a whole part with a file name")
        if (name := (part.filename or "").rpartition("/")[2]) in _TOKENIZER_FILES:
            continue
        if name not in ADAPTER_FILES:
            taken = f"{ADAPTER_CONFIG}, {ADAPTER_WEIGHTS}, a chat template and tokenizer files"
            raise InvalidArgumentError(f"{brief(name)} is not taken; an upload has only {taken}")
        if files.setdefault(name, part) is not part:
            raise InvalidArgumentError(f"the upload has {name} twice")
        if not part.size:
            raise InvalidArgumentError(f"{name} is empty")
        if name != ADAPTER_WEIGHTS and part.size > MAX_TEXT_BYTES:
            raise HttpRefusal(413, f"{name} is larger than {MAX_TEXT_BYTES >> 20} MiB")
    if missing := {ADAPTER_CONFIG, ADAPTER_WEIGHTS} - files.keys():
        raise InvalidArgumentError(f"the upload has no {min(missing)}")
    return files


async def _limited(request: ApiRequest) -> AsyncGenerator[bytes, None]:
    size = 0
    async for part in read_parts(request):
        _check_size(size := size + len(part))
        yield part


def _check_size(size: int) -> None:
    if size > MAX_UPLOAD_BYTES:
        raise HttpRefusal(413, f"the upload is larger than {MAX_UPLOAD_BYTES >> 30} GiB")

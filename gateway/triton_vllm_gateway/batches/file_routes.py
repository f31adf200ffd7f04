"""`/v1/files`: the inputs and outputs of batches."""

import asyncio
import itertools
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Final

from sqlalchemy import Connection, Row
from starlette.datastructures import FormData, UploadFile
from starlette.responses import Response

from triton_vllm_gateway.batches import files
from triton_vllm_gateway.batches.files import CHUNK_BYTES
from triton_vllm_gateway.http.body import read_form, read_parts
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.responses import HeldStream, json_response
from triton_vllm_gateway.http.routing import Operation
from triton_vllm_gateway.keyed_request import SMALL_BYTES
from triton_vllm_gateway.store import listing
from triton_vllm_gateway.store.database import Database, DatabaseAwayError
from triton_vllm_gateway.store.tables import Owner
from triton_vllm_protocol.budget import Budget
from triton_vllm_protocol.dialects.errors import HttpRefusal
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.values import one_of

MAX_FILE_BYTES: Final = 200 << 20
MAX_SPOOLED_BYTES: Final = 1 << 30  # of all uploads, which wait in temporary files until whole


@dataclass
class FilesApi(listing.StoredApi):
    _spool: Budget = field(default_factory=lambda: Budget(MAX_SPOOLED_BYTES))

    def operations(self) -> list[Operation]:
        return [
            Operation("GET", "/v1/files", self._list, "Your files"),
            Operation(
                "POST", "/v1/files", self._upload, "A form with file and purpose", uploads=True
            ),
            Operation("GET", "/v1/files/{id}", self._show, "One of them"),
            Operation("DELETE", "/v1/files/{id}", self._delete, "Delete it"),
            Operation("GET", "/v1/files/{id}/content", self._content, "Its content"),
        ]

    async def _upload(self, request: ApiRequest) -> Response:
        if request.headers.get("content-encoding", "identity") != "identity":
            raise HttpRefusal(415, "an upload takes no Content-Encoding")
        announced = int(request.headers.get("content-length", 0))
        _check_size(announced - SMALL_BYTES)
        owner = await self._owner(request)
        with self._spool.claim(request.caller_name, announced or MAX_FILE_BYTES) as room:
            await asyncio.wrap_future(room.granted)
            async with read_form(request, _limited(request), CHUNK_BYTES) as (form, file):
                return json_response(_describe(await self._store(owner, form, file)))

    async def _store(self, owner: Owner, form: FormData, file: UploadFile) -> Row[Any]:
        purpose = one_of("batch")("purpose", form.get("purpose"))
        lifetime = {name: form.get(f"expires_after[{name}]") for name in ("anchor", "seconds")}
        seconds = listing.read_lifetime("expires_after", lifetime, self.settings)
        if not file.size:
            raise InvalidArgumentError("file is empty")
        _check_size(file.size)
        id, numbers = await self.database.write(files.begin, owner), itertools.count()
        try:
            while chunk := await file.read(CHUNK_BYTES):
                await self.database.write(self._append, owner, id, next(numbers), chunk)
            name = (file.filename or "").replace("\0", "")[:255] or "input.jsonl"
            return await self.database.write(files.finish, id, name, purpose, seconds)
        except Exception:
            with suppress(DatabaseAwayError):  # then it expires
                await self.database.write(files.remove, id)
            raise

    def _append(self, db: Connection, owner: Owner, id: str, number: int, chunk: bytes) -> None:
        files.append(db, id, number, chunk)
        if files.stored_bytes(db, owner) > self.settings.max_stored_bytes:
            raise listing.no_room(self.settings)

    async def _list(self, request: ApiRequest) -> Response:
        page = listing.read_page(request, usual=10_000, most=10_000)
        if purpose := request.query_params.get("purpose"):
            listing.read_id("purpose", purpose)
        owner = await self._owner(request)
        rows = await self.database.read(files.page, owner, page, purpose)
        return listing.list_response(list(map(_describe, rows)), page)

    async def _show(self, request: ApiRequest) -> Response:
        return json_response(_describe(await self._find(request, "file", files.find)))

    async def _delete(self, request: ApiRequest) -> Response:
        file = await self._find(request, "file", files.find)
        await self.database.write(files.remove, file.id)
        return json_response({"id": file.id, "object": "file", "deleted": True})

    async def _content(self, request: ApiRequest) -> Response:
        file = await self._find(request, "file", files.find)

        async def whole() -> AsyncGenerator[bytes, None]:
            size = 0
            async for chunk in read_file(self.database, file.id):
                size += len(chunk)
                yield chunk
            if size < file.bytes:  # it was deleted meanwhile
                raise listing.not_found("file", file.id)

        response = HeldStream(whole(), "application/octet-stream")
        response.headers["content-disposition"] = "attachment"
        return response


async def _limited(request: ApiRequest) -> AsyncGenerator[bytes, None]:
    size = 0
    async for part in read_parts(request):
        _check_size((size := size + len(part)) - SMALL_BYTES)
        yield part


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise HttpRefusal(413, f"file is larger than {MAX_FILE_BYTES >> 20} MB")


async def read_file(database: Database, id: str) -> AsyncGenerator[bytes, None]:
    numbers = itertools.count()
    while chunk := await database.read(files.chunk, id, next(numbers)):
        yield chunk


def _describe(file: Row[Any]) -> dict[str, Any]:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.bytes,
        "created_at": int(file.created_at),
        "expires_at": int(file.expires_at),
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
    }

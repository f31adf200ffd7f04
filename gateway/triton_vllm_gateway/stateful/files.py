"""`/v1/files`: the inputs and outputs of batches."""

import itertools
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row
from starlette.responses import Response

from triton_vllm_gateway.deployment import Deployment
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.responses import HeldStream, json_response
from triton_vllm_gateway.http.routing import Operation
from triton_vllm_gateway.settings import GatewaySettings
from triton_vllm_gateway.stateful import listing
from triton_vllm_gateway.stateful.upload import Upload
from triton_vllm_gateway.store import files
from triton_vllm_gateway.store.database import Database, DatabaseAwayError
from triton_vllm_gateway.store.rows import Owner, stored_bytes
from triton_vllm_protocol.values import one_of


@dataclass
class FilesApi:
    database: Database
    deployment: Deployment
    settings: GatewaySettings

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
        upload, numbers = Upload(request), itertools.count()
        owner = await self.deployment.owner(request.key.owner)
        id = await self.database.write(files.begin, owner)
        try:
            async for chunk in upload.chunks():
                await self.database.write(self._append, owner, id, next(numbers), chunk)
            return json_response(_describe(await self._finish(upload, id)))
        except Exception:
            with suppress(DatabaseAwayError):  # then it expires
                await self.database.write(files.remove, id)
            raise

    def _append(self, db: Connection, owner: Owner, id: str, number: int, chunk: bytes) -> None:
        files.append(db, id, number, chunk)
        if stored_bytes(db, owner) > self.settings.max_stored_bytes:
            raise listing.no_room(self.settings)

    async def _finish(self, upload: Upload, id: str) -> Row[Any]:
        fields = upload.fields
        purpose = one_of("batch")("purpose", fields.get("purpose"))
        lifetime = {name: fields.get(f"expires_after[{name}]") for name in ("anchor", "seconds")}
        seconds = listing.read_lifetime("expires_after", lifetime, self.settings)
        name = upload.filename or "input.jsonl"
        return await self.database.write(files.finish, id, name, purpose, seconds)

    async def _list(self, request: ApiRequest) -> Response:
        page = listing.read_page(request, usual=10_000, most=10_000)
        if purpose := request.query_params.get("purpose"):
            listing.read_id("purpose", purpose)
        owner = await self.deployment.owner(request.key.owner)
        rows = await self.database.read(files.page, owner, page, purpose)
        return listing.list_response(list(map(_describe, rows)), page)

    async def _show(self, request: ApiRequest) -> Response:
        return json_response(_describe(await self._find(request)))

    async def _delete(self, request: ApiRequest) -> Response:
        file = await self._find(request)
        await self.database.write(files.remove, file.id)
        return json_response({"id": file.id, "object": "file", "deleted": True})

    async def _content(self, request: ApiRequest) -> Response:
        file = await self._find(request)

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

    async def _find(self, request: ApiRequest) -> Row[Any]:
        id = listing.path_id(request, "file")
        owner = await self.deployment.owner(request.key.owner)
        if file := await self.database.read(files.find, owner, id):
            return file
        raise listing.not_found("file", id)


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

"""`/v1/files`."""

import asyncio
import random
import time

from openai.types import FileObject
from sqlalchemy import func, select

from tests.support.keys import keys
from triton_vllm_gateway.batches import file_routes as files
from triton_vllm_gateway.batches.files import CHUNK_BYTES
from triton_vllm_gateway.batches.tables import file_chunks


async def stored_chunks(gateway):
    return await gateway.database.read(lambda db: db.scalar(select(func.count(file_chunks.c.data))))


async def test_a_file_comes_back_byte_for_byte_until_it_is_deleted(start):
    gateway, content = await start(), random.Random(1).randbytes(2 * CHUNK_BYTES + 1)
    file = FileObject.model_validate((await gateway.upload(content, "zażółć 1.jsonl")).json())
    assert (file.bytes, file.filename, file.purpose) == (len(content), "zażółć 1.jsonl", "batch")
    assert (await gateway.get(f"/v1/files/{file.id}/content")).content == content

    assert (await gateway.delete(f"/v1/files/{file.id}")).json()["deleted"]
    assert (await gateway.get(f"/v1/files/{file.id}")).status_code == 404
    assert await stored_chunks(gateway) == 0


async def test_lists_come_in_pages_newest_first(start):
    gateway = await start()
    ids = [(await gateway.upload(b"x")).json()["id"] for _ in range(3)]

    async def listed(**query):
        page = (await gateway.get("/v1/files", params=query)).json()
        return [each["id"] for each in page["data"]], page["has_more"]

    assert await listed(limit=2) == ([ids[2], ids[1]], True)
    assert await listed(limit=2, after=ids[1]) == ([ids[0]], False)
    assert await listed(order="asc", after=ids[0]) == (ids[1:], False)
    assert await listed(purpose="batch_output") == ([], False)
    assert "limit must be" in (await gateway.get("/v1/files?limit=0")).text


async def test_a_bad_upload_is_named_and_leaves_nothing(start, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1 << 20)
    gateway, form = await start(), {"content-type": "multipart/form-data; boundary=b"}
    begun = (
        b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
        + b"x" * CHUNK_BYTES * 2
    )
    for reply, status, words in [
        (await gateway.upload(b"x", purpose="fine-tune"), 400, "purpose must be"),
        (await gateway.upload(b""), 400, "file is empty"),
        (await gateway.upload(b"x" * ((1 << 20) + 1)), 413, "larger than 1 MB"),
        (await gateway.upload(b"x", **{"expires_after[seconds]": "1"}), 400, "expires_after"),
        (await gateway.post("/v1/files", json={}), 400, "multipart/form-data"),
        (await gateway.post("/v1/files", content=begun, headers=form), 400, "a whole part"),
        (
            await gateway.post("/v1/files", content=b"--b\r\n\0", headers=form),
            400,
            "cannot be read",
        ),
    ]:
        assert (reply.status_code, words in reply.text) == (status, True), reply.text
    assert await stored_chunks(gateway) == 0


async def test_each_key_has_its_own_files_and_its_own_room(start, database, new_key):
    ann, admin = new_key("ann"), new_key("root", "--admin")
    gateway = await start("--max-stored-bytes", 10_000)
    id = (await gateway.upload(b"x" * 6000, key=ann)).json()["id"]
    refusal = await gateway.upload(b"x" * 6000, key=ann)
    assert (refusal.status_code, "--max-stored-bytes" in refusal.text) == (413, True)

    keys(database, "revoke", "ann")
    for other in (admin, new_key("ann")):
        gateway = await start("--max-stored-bytes", 10_000)
        gateway.headers.update(other)
        assert (await gateway.get("/v1/files")).json()["data"] == []
        for reply in (
            await gateway.get(f"/v1/files/{id}/content"),
            await gateway.delete(f"/v1/files/{id}"),
            await gateway.ask("/v1/batches", input_file_id=id, endpoint="/generate"),
        ):
            assert reply.status_code == 404
        assert (await gateway.upload(b"x" * 6000)).status_code == 200


async def test_an_expired_file_is_gone_from_the_database(start, monkeypatch):
    gateway, clock = await start(), time.time
    lifetime = {"expires_after[anchor]": "created_at", "expires_after[seconds]": "3600"}
    await gateway.upload(b"brief", **lifetime)
    lasting = (await gateway.upload(b"lasting")).json()
    assert lasting["expires_at"] - lasting["created_at"] == 30 * 86_400

    monkeypatch.setattr(time, "time", lambda: clock() + 3601)
    assert (await gateway.get("/v1/files")).json()["data"] == [lasting]
    async with asyncio.timeout(10):
        while await stored_chunks(gateway) != 1:
            await asyncio.sleep(0.01)

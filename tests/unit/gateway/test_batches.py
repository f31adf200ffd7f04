"""`/v1/batches`, over `/generate` of a stand-in SDK."""

import asyncio
import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types import Batch
from sqlalchemy import update

from tests.support.keys import keys
from tests.unit.gateway.fakes import FakeClient, forever, model, until
from triton_vllm_gateway.batches import input_file as batch_input
from triton_vllm_gateway.batches import run as batch_run
from triton_vllm_gateway.batches.tables import batches
from triton_vllm_protocol.errors import UnavailableError

ENDED = ("completed", "failed", "cancelled", "expired")


def line(id, url="/generate", **body):
    fields = {"custom_id": str(id), "method": "POST", "url": url}
    return json.dumps(fields | {"body": {"prompt": f"p{id}"} | body}).encode() + b"\n"


def lines(count):
    return b"".join(map(line, range(count)))


async def submit(gateway, content, endpoint="/generate", **fields):
    file = (await gateway.upload(content)).json()
    reply = await gateway.ask("/v1/batches", input_file_id=file["id"], endpoint=endpoint, **fields)
    return Batch.model_validate(reply.json())


async def reached(gateway, batch, condition=lambda batch: batch.status in ENDED):
    async with asyncio.timeout(30):
        while not condition(batch):
            await asyncio.sleep(0.01)
            batch = Batch.model_validate((await gateway.get(f"/v1/batches/{batch.id}")).json())
    return batch


async def results(gateway, file_id):
    content = (await gateway.get(f"/v1/files/{file_id}/content")).content
    return list(map(json.loads, content.splitlines()))


async def ids(gateway, file_id):
    return [int(each["custom_id"]) for each in await results(gateway, file_id)]


async def half_done(gateway):
    """A batch of six lines, whose last three wait until the returned event is set."""
    go_on, sdk = asyncio.Event(), gateway.sdk
    sdk.script = ["answer", lambda: go_on.wait() if len(sdk.calls) > 3 else asyncio.sleep(0)]
    batch = await submit(gateway, lines(6))
    return await reached(gateway, batch, lambda batch: batch.request_counts.completed == 3), go_on


@pytest.fixture
def one_at_a_time(monkeypatch):
    monkeypatch.setattr(batch_run, "concurrency_for", lambda _: 1)


async def test_answers_and_refusals_go_to_their_files_in_order(start, new_key):
    key = new_key("ann", "--model=vllm_model", "--requests-per-minute=1")
    gateway = await start(sdk=FakeClient(model("vllm_model"), model("secret")))
    gateway.headers.update(key)
    content = line(0) + line(1, max_tokns=1) + b"\r\n" + line(2, model="secret") + line(3).rstrip()
    made = await submit(gateway, b"\xef\xbb\xbf" + content, metadata={"note": "a\0b"})
    batch = await reached(gateway, made)

    assert (made.status, batch.status) == ("validating", "completed")
    assert (batch.metadata, batch.usage.total_tokens) == ({"note": "a\0b"}, 6)
    assert batch.request_counts.model_dump() == {"total": 4, "completed": 2, "failed": 2}
    answers = await results(gateway, batch.output_file_id)
    assert [(each["custom_id"], each["response"]["body"]) for each in answers] == [
        (id, {"text": "one two"}) for id in "03"
    ]
    refusals = await results(gateway, batch.error_file_id)
    assert [each["response"]["status_code"] for each in refusals] == [400, 403]
    assert {(call["background"], call["caller"].name) for call in gateway.sdk.calls} == {
        (True, "ann")
    }
    [used] = (await gateway.get("/usage")).json()["data"]
    assert (used["requests"], used["completion_tokens"]) == (2, 4)


async def test_bad_lines_fail_the_batch_by_their_numbers_before_any_runs(start, monkeypatch):
    gateway = await start("--max-body-bytes", 500)
    content = [line(0), b"\n{oops\n", line(0), line(1, "/tokenize"), line(2, stream=True)]
    content += [line(3, prompt="x" * 500), b'{"custom_id": "caf\xe9"}\n']
    batch = await reached(gateway, await submit(gateway, b"".join(content)))
    assert (batch.status, batch.output_file_id, gateway.sdk.calls) == ("failed", None, [])
    assert [(each.line, each.code) for each in batch.errors.data] == [
        (3, "invalid_request"),
        (4, "duplicate_custom_id"),
        (5, "url_mismatch"),
        (6, "invalid_request"),
        (7, "line_too_long"),
        (8, "invalid_request"),
    ]

    monkeypatch.setattr(batch_input, "MAX_LINES", 2)
    assert (await reached(gateway, await submit(gateway, lines(2)))).status == "completed"
    for content, words in [
        (lines(3), "line 3: a batch may have 2 requests"),
        (b" \n", "no requests"),
        (lines(1).decode().encode("utf-16"), "UTF-16"),
    ]:
        [error] = (await reached(gateway, await submit(gateway, content))).errors.data
        assert words in error.message


@settings(max_examples=50)
@given(st.lists(st.text("ab \r\n", max_size=6).map(str.encode), max_size=8))
def test_lines_and_their_numbers_do_not_depend_on_the_chunks(chunks):
    async def read():
        async def source():
            for chunk in chunks:
                yield chunk

        return [each async for each in batch_input.numbered_lines(source(), 100)]

    numbered = enumerate(b"".join(chunks).split(b"\n"), 1)
    assert asyncio.run(read()) == [each for each in numbered if each[1].strip()]


async def test_a_bad_request_for_a_batch_names_its_field(start):
    gateway = await start()
    good = {"input_file_id": (await gateway.upload(lines(1))).json()["id"], "endpoint": "/generate"}
    for name, value in [
        ("endpoint", "/v1/batches"),
        ("endpoint", None),
        ("completion_window", "1h"),
        ("metadata", {"a": 1}),
        ("input_file_id", "\0"),
        ("output_expires_after", {"seconds": 5}),
    ]:
        reply = await gateway.ask("/v1/batches", **good | {name: value})
        assert (reply.status_code, name in reply.text) == (400, True), reply.text


async def test_a_batch_waits_out_a_server_that_is_away_even_with_its_input_deleted(start):
    gateway = await start()
    gateway.sdk.script = [UnavailableError("away")]
    batch = await submit(gateway, lines(2))
    await until(lambda: len(gateway.sdk.calls) > 4)
    await gateway.delete(f"/v1/files/{batch.input_file_id}")
    await gateway.stop()
    other = await start()
    assert await ids(other, (await reached(other, batch)).output_file_id) == [0, 1]


@pytest.mark.parametrize("outcome", ["cancelled", "expired"])
async def test_a_batch_that_is_cut_short_keeps_its_answers_and_names_the_rest(
    start, one_at_a_time, monkeypatch, outcome
):
    gateway, clock = await start(), time.time
    batch, _ = await half_done(gateway)
    path = f"/v1/batches/{batch.id}"
    assert (await gateway.delete(path)).status_code == 409
    if outcome == "cancelled":
        assert (await gateway.post(f"{path}/cancel")).json()["cancelling_at"]
    else:
        monkeypatch.setattr(time, "time", lambda: clock() + 86_401)
    batch = await reached(gateway, batch)

    assert batch.status == outcome
    # The jump of the clock also ends the lease, so a second run may close the batch first.
    await until(lambda: not gateway.sdk.open_calls)
    assert await ids(gateway, batch.output_file_id) == [0, 1, 2]
    rest = await results(gateway, batch.error_file_id)
    assert [(each["custom_id"], each["error"]["code"]) for each in rest] == [
        (id, f"batch_{outcome}") for id in "345"
    ]
    assert (await gateway.delete(path)).json()["deleted"]
    assert (await gateway.get("/v1/batches")).json()["data"] == []


async def test_a_gateway_that_was_taken_for_dead_adds_nothing(start, one_at_a_time, monkeypatch):
    slow, thawed = await start(), asyncio.Event()
    batch, go_on = await half_done(slow)

    async def late(*change, write=slow.database.write, **more):
        await thawed.wait()
        return await write(*change, **more)

    slow.database.write = late
    other = await start()
    other.sdk.script = ["other", thawed.wait]
    while not other.sdk.calls:
        await other.database.write(lambda db: db.execute(update(batches).values(leased_until=0)))
        await asyncio.sleep(0.2)
    go_on.set()
    await until(lambda: len(slow.sdk.calls) == 6 and not slow.sdk.open_calls)
    thawed.set()

    batch = await reached(other, batch)
    answers = await results(other, batch.output_file_id)
    assert [(each["custom_id"], each["response"]["body"]["text"]) for each in answers] == [
        *((id, "answer") for id in "012"),
        *((id, "other") for id in "345"),
    ]
    assert batch.request_counts.completed == 6


async def test_a_batch_is_its_keys_alone_and_ends_with_it(start, database, new_key):
    ann, admin, gateway = new_key("ann"), new_key("root", "--admin"), await start()
    gateway.sdk.script = [forever]
    gateway.headers.update(ann)
    path = f"/v1/batches/{(await submit(gateway, lines(2))).id}"
    await until(lambda: gateway.sdk.open_calls == 2)

    assert (await gateway.get("/v1/batches", headers=admin)).json()["data"] == []
    for method, end in (("GET", ""), ("DELETE", ""), ("POST", "/cancel")):
        assert (await gateway.request(method, path + end, headers=admin)).status_code == 404
    assert (await gateway.get(path)).json()["status"] == "in_progress"
    keys(database, "revoke", "ann")
    await until(lambda: gateway.sdk.open_calls == 0)


async def test_a_batch_stops_when_its_key_has_no_room_left(start, one_at_a_time):
    gateway = await start("--max-stored-bytes", 10_000)
    gateway.sdk.script = ["x" * 4000, lambda: asyncio.sleep(3600 * (len(gateway.sdk.calls) > 2))]
    batch = await reached(gateway, await submit(gateway, lines(3)))
    assert (batch.status, batch.errors.data[0].code) == ("failed", "storage_limit")
    assert await ids(gateway, batch.output_file_id) == [0, 1]
    assert await ids(gateway, batch.error_file_id) == [2]


async def test_lines_with_one_beginning_run_together_and_identical_ones_once(start, one_at_a_time):
    gateway = await start()
    prompts = [letter * 200 + end for end in "12" for letter in "ab"] * 2
    content = b"".join(line(id, prompt=each, temperature=0) for id, each in enumerate(prompts))
    batch = await reached(gateway, await submit(gateway, content + line(8) + line(9, prompt="p8")))
    assert await ids(gateway, batch.output_file_id) == list(range(10))
    assert [call["prompt"][-2:] for call in gateway.sdk.calls] == [
        "a1",
        "a2",
        "b1",
        "b2",
        "p8",
        "p8",
    ]
    assert batch.usage.total_tokens == 6 * 3

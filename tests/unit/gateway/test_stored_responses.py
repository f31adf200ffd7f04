"""What `/v1/responses` keeps, for whom, and for how long."""

import asyncio
import random
import sqlite3
import time
from contextlib import closing

import psycopg
from sqlalchemy import text

from tests.unit.gateway.fakes import until_status
from triton_vllm_gateway.store import engines


def user(text):
    return {"role": "user", "content": text}


async def respond(gateway, **fields):
    reply = await gateway.ask("/v1/responses", **{"input": "a"} | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()


async def test_a_conversation_goes_on_in_another_gateway_without_its_first_response(start):
    one = await start()
    first = await respond(one, instructions="only for this turn")
    second = await respond(one, input=[user("b")], previous_response_id=first["id"])
    assert (second["store"], second["previous_response_id"]) == (True, first["id"])
    assert (await one.delete(f"/v1/responses/{first['id']}")).json()["deleted"]
    await one.stop()

    other = await start()
    assert (await other.get(f"/v1/responses/{first['id']}")).status_code == 404
    assert (await other.get(f"/v1/responses/{second['id']}")).json() == second
    await respond(other, input="c", previous_response_id=second["id"])
    said = {"role": "assistant", "content": "one two"}
    assert other.sdk.calls[0]["prompt"].messages == [user("a"), said, user("b"), said, user("c")]


async def test_input_items_come_in_pages(start):
    gateway = await start()
    path = f"/v1/responses/{(await respond(gateway, input=list(map(user, 'aab'))))['id']}"

    async def listed(**query):
        page = (await gateway.get(f"{path}/input_items", params=query)).json()
        return "".join(item["content"][0]["text"] for item in page["data"]), page

    texts, page = await listed(limit=2)
    assert (texts, page["has_more"]) == ("ba", True)
    assert (await listed(after=page["last_id"]))[0] == "a"
    assert (await listed(order="asc"))[0] == "aab"


async def test_a_response_is_its_keys_alone(start, new_key):
    ann, admin, gateway = new_key("ann"), new_key("root", "--admin"), await start()
    gateway.headers.update(ann)
    path = f"/v1/responses/{(id := (await respond(gateway))['id'])}"
    gateway.headers.update(admin)
    for method, end in (("GET", ""), ("DELETE", ""), ("GET", "/input_items")):
        assert (await gateway.request(method, path + end)).status_code == 404
    reply = await gateway.ask("/v1/responses", input="b", previous_response_id=id)
    assert (reply.status_code, "names no stored response" in reply.text) == (400, True)
    assert (await gateway.get(path, headers=ann)).status_code == 200


async def test_the_caller_or_the_operator_can_turn_keeping_off(start):
    usual, forgetful = await start(), await start("--no-stored-responses")
    for gateway, store in ((usual, False), (forgetful, True)):
        response = await respond(gateway, store=store)
        assert response["store"] is False
        assert (await gateway.get(f"/v1/responses/{response['id']}")).status_code == 404
    reply = await forgetful.ask("/v1/responses", input="b", previous_response_id="resp_1")
    assert (reply.status_code, "stores no responses" in reply.text) == (400, True)


async def test_no_response_goes_before_its_time_to_make_room(start, monkeypatch):
    gateway, clock = await start("--max-stored-bytes", 7000, "--keep-days", 1), time.time
    made = [await respond(gateway, input=words(seed)) for seed in range(3)]
    assert [each["store"] for each in made] == [True, True, False]
    assert (await gateway.upload(b"a" * 5000)).status_code == 200
    paths = [f"/v1/responses/{each['id']}" for each in made]
    assert [(await gateway.get(path)).status_code for path in paths] == [200, 200, 404]
    await gateway.delete(paths[0])
    assert (await respond(gateway))["store"]

    monkeypatch.setattr(time, "time", lambda: clock() + 86_401)
    await until_status(gateway, paths[1], 404)


def words(seed):
    return random.Random(seed).randbytes(2500).hex()


async def stored(gateway, figure="sum(bytes)"):
    return await gateway.database.read(
        lambda db: db.scalar(text(f"SELECT {figure} FROM responses"))
    )


async def test_storage_grows_with_the_turns_and_goes_with_the_last(start):
    gateway, ids, sizes = await start(), [None], []
    for turn in range(40):
        ids.append((await respond(gateway, input=words(turn), previous_response_id=ids[-1]))["id"])
        sizes.append(await stored(gateway))
    assert sizes[39] < 10.5 * int(sizes[3])

    for id in random.Random(0).sample(ids[1:-1], 39):
        assert (await gateway.delete(f"/v1/responses/{id}")).status_code == 200
    last = await gateway.get(f"/v1/responses/{ids[-1]}/input_items?order=asc&limit=100")
    assert [each["content"][0]["text"] for each in last.json()["data"][::2]] == [
        *map(words, range(40))
    ]
    await gateway.delete(f"/v1/responses/{ids[-1]}")
    assert await stored(gateway, "count(*)") == 0


async def test_a_turn_stays_whole_when_the_one_before_it_is_deleted_meanwhile(start):
    gateway = await start()
    first = await respond(gateway)
    gateway.sdk.script = [lambda: gateway.delete(f"/v1/responses/{first['id']}"), "late"]
    second = await respond(gateway, input="b", previous_response_id=first["id"])
    listed = (await gateway.get(f"/v1/responses/{second['id']}/input_items?order=asc")).json()
    assert [item["content"][0]["text"] for item in listed["data"]] == ["a", "one two", "b"]


async def test_an_item_reference_gives_what_previous_response_id_gives(start):
    gateway, history, last = await start(), [], None
    for turn in range(12):
        history.append(user(words(turn)))
        before, last = last, await respond(gateway, input=history)
        history.append({"type": "item_reference", "id": last["output"][0]["id"]})
    assert await stored(gateway) < 12 * 4500
    await respond(gateway, input=[history[-2]], previous_response_id=before["id"])
    by_reference, by_id = (call["prompt"].messages for call in gateway.sdk.calls[-2:])
    assert by_reference == by_id and len(by_id) == 23

    reply = await gateway.ask("/v1/responses", input=[user("a"), {"id": "msg_gone"}])
    assert (reply.status_code, "input[1] names 'msg_gone'" in reply.text) == (400, True)


async def test_references_cannot_multiply_a_body_past_its_limit(start):
    gateway = await start("--max-body-bytes", 100_000)
    gateway.sdk.script = [words(0)]
    reference = {"id": (await respond(gateway))["output"][0]["id"]}
    assert (await gateway.ask("/v1/responses", input=[reference] * 1000)).status_code == 413


async def test_nothing_is_called_stored_while_the_file_is_locked(start, database, monkeypatch):
    if "://" in database:
        lock = closing(psycopg.connect(database))
    else:
        monkeypatch.setattr(engines, "_WAIT_SECONDS", 0.2)
        lock = closing(sqlite3.connect(database, isolation_level=None))
    gateway = await start()
    assert (await respond(gateway))["store"]
    with lock as other:
        other.execute("LOCK responses" if "://" in database else "BEGIN IMMEDIATE")
        made = await asyncio.gather(*(respond(gateway) for _ in range(20)))
        assert {each["store"] for each in made} == {False}
    async with asyncio.timeout(30):
        while not (await respond(gateway))["store"]:
            await asyncio.sleep(0.05)

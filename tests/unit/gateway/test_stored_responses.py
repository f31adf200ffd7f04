"""What `/v1/responses` keeps, for whom, and for how long."""

import json
import random
import time

from tests.unit.gateway.fakes import until_status

SAID = {"role": "assistant", "content": "one two"}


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
    assert json.loads(other.sdk.calls[0]["body"]) == {
        "input": [user("a"), SAID, user("b"), SAID, user("c")],
        "previous_response_id": None,
    }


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


async def test_responses_go_when_they_are_old_and_the_oldest_when_room_is_short(start, monkeypatch):
    gateway, clock = await start("--max-stored-bytes", 10_000, "--keep-days", 1), time.time
    texts = [random.Random(seed).randbytes(2500).hex() for seed in range(3)]
    paths = [f"/v1/responses/{(await respond(gateway, input=text))['id']}" for text in texts]
    await until_status(gateway, paths[0], 404)
    assert [(await gateway.get(path)).status_code for path in paths[1:]] == [200, 200]
    monkeypatch.setattr(time, "time", lambda: clock() + 86_401)
    await until_status(gateway, paths[2], 404)

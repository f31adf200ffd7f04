"""The `/admin` routes, and what keys and aliases do once they are changed."""

import logging
from collections import Counter
from datetime import date

import pytest

from tests.support.keys import bearer, keys
from tests.unit.gateway.fakes import FakeClient, model, until_status
from triton_vllm_client import InvalidArgumentError, UnavailableError
from triton_vllm_gateway.admin import routes
from triton_vllm_gateway.keys import usage

CONFIG, WEIGHTS = ("adapter_config.json", b"{}"), ("adapter_model.safetensors", b"x")


@pytest.fixture
async def gateway(start, new_key, monkeypatch):
    """It sends an admin's key, unless a request has another."""
    monkeypatch.setattr(routes, "FOLLOW_SECONDS", 0)
    key = new_key("root", "--admin")
    models = (model("big", adapters=("own",)), model("small"), model("embedder", task="embed"))
    running = await start(sdk=FakeClient(*models))
    running.headers.update(key)
    return running


async def add(gateway, name, **settings):
    return bearer((await gateway.ask("/admin/keys", name=name, **settings)).json()["secret"])


async def complete(gateway, key=None, path="/v1/completions", **body):
    return await gateway.post(path, json={"model": "big"} | body, headers=key)


async def test_without_an_admin_key_the_routes_do_not_exist(start, new_key):
    async def assert_hidden(headers):
        for method, path in [
            ("GET", "keys"),
            ("PUT", "keys"),
            ("POST", "adapters/a"),
            ("GET", "key"),
        ]:
            reply = await gateway.request(method, f"/admin/{path}", headers=headers)
            assert reply.status_code == 404 and reply.text.count("/admin") == 1
        assert "/admin" not in (await gateway.get("/openapi.json", headers=headers)).text

    gateway = await start()
    await assert_hidden(None)
    user, admin = new_key("ann"), new_key("root", "--admin")
    await until_status(gateway, "/admin/keys", 401)
    await assert_hidden(user)
    assert "/admin/keys" in (await gateway.get("/openapi.json", headers=admin)).text


async def test_a_key_keeps_its_data_through_changes_and_a_new_secret(gateway, caplog):
    caplog.set_level(logging.INFO)
    key = await add(gateway, "ann", models=["small"], requests_per_minute=50)
    file = (await gateway.upload(b"{}", key=key)).json()["id"]
    assert (await complete(gateway, key)).status_code == 403
    shown = (await gateway.ask("/admin/keys/ann", models=None, weight=7)).json()
    assert (shown["models"], shown["weight"], shown["requests_per_minute"]) == ([], 7, 50)
    assert (await complete(gateway, key)).status_code == 200
    assert gateway.sdk.calls[-1]["caller"].weight == 7

    rotated = bearer((await gateway.post("/admin/keys/ann/rotate")).json()["secret"])
    assert (await complete(gateway, key)).status_code == 401
    assert (await gateway.get(f"/v1/files/{file}", headers=rotated)).status_code == 200
    await gateway.delete("/admin/keys/ann")
    assert (await complete(gateway, rotated)).status_code == 401
    assert "is revoked" in (await gateway.post("/admin/keys/ann/rotate")).text

    changes = (await gateway.get("/admin/changes")).json()["data"]
    assert [each["key"] for each in changes] == ["root"] * 4 + ["the command line"]
    assert "root gave the key ann a new secret" in caplog.text
    assert "sk-" not in caplog.text + str(changes)


async def test_a_key_holds_through_its_last_day(gateway, database):
    key = await add(gateway, "ann", expires=usage.today().isoformat())
    assert (await complete(gateway, key)).status_code == 200
    await gateway.ask("/admin/keys/ann", expires="2020-02-29")
    reply = await complete(gateway, key)
    assert reply.status_code == 401 and "expired" in reply.text
    assert keys(database, "list").splitlines()[1].split()[1::9] == ["expired", "2020-02-29"]
    keys(database, "set", "ann", "--expires", "90d")
    await until_status(gateway, "/v1/models", 200, key)


async def test_a_months_budget_counts_batches_and_other_gateways(gateway, start, monkeypatch):
    key = await add(gateway, "ann", tokens_per_month=100)
    line = '{"custom_id": "%d", "method": "POST", "url": "/v1/completions", "body": %s}\n'
    body = '{"model": "big", "prompt": "a", "max_tokens": 2}'
    lines = "".join(line % (number, body) for number in range(40))
    file = (await gateway.upload(lines.encode(), key=key)).json()["id"]
    fields = {"input_file_id": file, "endpoint": "/v1/completions", "completion_window": "24h"}
    batch = (await gateway.post("/v1/batches", json=fields, headers=key)).json()
    while batch["status"] != "completed":
        batch = (await gateway.get(f"/v1/batches/{batch['id']}", headers=key)).json()
    spent = 3 * batch["request_counts"]["completed"]
    assert 40 < spent <= 100 and batch["request_counts"]["failed"]
    listed = (await gateway.get("/admin/keys")).json()["data"]
    assert listed[0]["month_tokens"] == spent

    other = await start(sdk=gateway.sdk)
    refusal = await complete(other, key, max_tokens=60)
    assert refusal.json()["error"]["code"] == "insufficient_quota"
    assert (refusal.status_code, refusal.headers["x-should-retry"]) == (429, "false")
    monkeypatch.setattr(usage, "today", lambda: date(2999, 1, 1))
    assert (await complete(gateway, key, max_tokens=60)).status_code == 200


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("keys", {"name": "anonymous"}, "the gateway itself gives"),
        ("keys", {"name": "a", "wieght": 2}, "did you mean 'weight'"),
        ("keys", {"name": "a", "expires": "soon"}, "expires must be a day"),
        ("keys", {"name": "root"}, "already"),
        ("keys/root", {}, "name a setting"),
        ("aliases/a", {}, "targets must be"),
        ("aliases/a", {"targets": {"big": 0}}, "the weight of 'big'"),
        ("aliases/a", {"targets": {"bigg": 1}}, "did you mean 'big'"),
        ("aliases/a", {"targets": {"big": 1}, "fallbacks": ["embedder"]}, "cannot do the task"),
        ("aliases/a%00", {"targets": {"big": 1}}, "name must be"),
    ],
)
async def test_a_mistake_is_named(gateway, path, body, words):
    reply = await gateway.post(f"/admin/{path}", json=body)
    assert reply.status_code == 400 and words in reply.text, reply.text


@pytest.mark.parametrize(
    ("path", "files", "words"),
    [
        ("a?model=big", [CONFIG, ("adapter_model.bin", b"x")], "'adapter_model.bin' is not taken"),
        ("a?model=big", [CONFIG, WEIGHTS, ("../model.py", b"x")], "'model.py' is not taken"),
        ("a?model=big", [CONFIG, ("tokenizer.json", b"{}")], "no adapter_model.safetensors"),
        ("a?model=big", [CONFIG, WEIGHTS, CONFIG], "twice"),
        ("a?model=big", [(CONFIG[0], b" " * (17 << 20)), WEIGHTS], "larger than 16 MiB"),
        ("a", [CONFIG, WEIGHTS], "name its model: big, small"),
        ("a?model=bgi", [CONFIG, WEIGHTS], "no model 'bgi'"),
        ("own?model=big", [CONFIG, WEIGHTS], "the server's own files"),
        ("~trial-1", [CONFIG, WEIGHTS], "name must be"),
    ],
    ids=range(9),
)
async def test_an_upload_that_cannot_be_right_is_refused_at_once(gateway, path, files, words):
    reply = await gateway.post(f"/admin/adapters/{path}", files=[("file", each) for each in files])
    assert reply.is_client_error and words in reply.text, reply.text
    assert (await gateway.get("/admin/adapters")).json() == {"data": []}


async def test_an_alias_splits_by_weight_and_holds_for_its_deployments_gateways(gateway, start):
    await gateway.ask("/admin/aliases/big", targets={"big": 3, "own": 1})
    answered = Counter([(await complete(gateway)).json()["model"] for _ in range(400)])
    assert answered.keys() == {"big", "own"} and 55 < answered["own"] < 145
    rows = (await gateway.get("/usage")).json()["data"]
    assert {row["model"]: row["requests"] for row in rows} == {
        "big": answered["big"],
        "big:own": answered["own"],
    }

    named, other = [await start("--deployment", name, sdk=gateway.sdk) for name in "ab"]
    await named.post(
        "/admin/aliases/team/chat", json={"targets": {"small": 1}}, headers=gateway.headers
    )
    later = await start("--deployment", "a", sdk=gateway.sdk)
    replies = [await complete(each, gateway.headers, model="team/chat") for each in (later, other)]
    assert [each.status_code for each in replies] == [200, 404]
    await gateway.delete("/admin/aliases/big")
    assert {(await complete(gateway)).json()["model"] for _ in range(40)} == {"big"}


async def test_a_key_needs_all_that_an_alias_may_mean(gateway):
    await gateway.ask("/admin/aliases/chat", targets={"big": 1}, fallbacks=["small"])
    for name, status in (("chat", 200), ("big", 403)):
        key = await add(gateway, f"for-{name}", models=[name])
        assert (await complete(gateway, key, model="chat")).status_code == status
        assert ('"chat"' in (await gateway.get("/v1/models", headers=key)).text) == (status == 200)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
@pytest.mark.parametrize(
    ("script", "stream", "asked"),
    [
        ([UnavailableError("down")], False, ["big", "small"]),
        ([UnavailableError("down")], True, ["big", "small"]),
        (["half", UnavailableError("down")], False, ["big", "small"]),
        (["half", UnavailableError("down")], True, ["big"]),
        ([InvalidArgumentError("wrong")], False, ["big"]),
    ],
)
async def test_a_fallback_answers_only_while_nothing_has_been_sent(
    gateway, path, script, stream, asked
):
    async def mend():
        gateway.sdk.script = ["whole"]

    await gateway.ask("/admin/aliases/chat", targets={"big": 1}, fallbacks=["small"])
    key, gateway.sdk.script = await add(gateway, "ann", requests_per_minute=1), [mend, *script]
    reply = await complete(gateway, key, path, model="chat", stream=stream)
    assert [call["model"] for call in gateway.sdk.calls] == asked
    assert ("whole" in reply.text) == ('"model":"small"' in reply.text) == (len(asked) == 2)
    assert not ("half" in reply.text and "whole" in reply.text)

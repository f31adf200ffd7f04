"""Named keys: the command, their rights and limits, and how changes reach a gateway."""

import asyncio
import os
import time
from collections import Counter
from pathlib import Path

import pytest

from tests.support.keys import add_key, bearer, keys
from tests.unit.gateway.fakes import LEAST, FakeClient, InProcess, model, until, until_status
from triton_vllm_gateway.cli import main

BODY = {"prompt": "a"}


def test_add_prints_only_the_key_and_stores_only_its_hash(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("TRITON_VLLM_DATABASE")
    monkeypatch.setattr("platformdirs.user_data_path", lambda name, **_: tmp_path / name)
    main(["keys", "list"])
    assert not list(tmp_path.iterdir())
    main(["keys", "add", "ann"])
    (key,) = capsys.readouterr().out.splitlines()

    (file,) = (tmp_path / "triton-vllm").iterdir()
    assert key.startswith("sk-") and key[3:].encode() not in file.read_bytes()
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)


def test_list_shows_each_keys_settings(database):
    add_key(database, "ann", "--admin")
    add_key(database, "bob", "--model=a,b", "--weight=3", "--tokens-per-minute=500")
    keys(database, "revoke", "ann")
    keys(database, "set", "bob", "--tokens-per-month=70")
    today = time.strftime("%Y-%m-%d", time.gmtime())
    assert [line.split() for line in keys(database, "list").splitlines()[1:]] == [
        ["ann", "revoked", today, "admin", "1", "-", "-", "own", "all", "-", "-"],
        ["bob", "active", today, "user", "3", "-", "500", "own", "a,b", "0/70", "-"],
    ]
    with pytest.raises(SystemExit, match="there is a key 'bob' already"):
        add_key(database, "bob")
    with pytest.raises(SystemExit, match=r"no key 'bobb'.*'bob'"):
        keys(database, "revoke", "bobb")


@pytest.mark.parametrize(
    "words", ["=1+1", "anonymous", "a\x1b[2J", "a --weight=0", "a --model=,", "a --database="]
)
def test_a_bad_name_or_setting_makes_no_key(words, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        keys(tmp_path / "db", "add", *words.split())
    assert not list(tmp_path.iterdir())


async def test_keys_are_required_from_the_first_on_even_when_all_are_revoked(
    start, database, new_key
):
    gateway = await start()
    assert (await gateway.get("/stats")).status_code == 200
    ann = new_key("ann")
    await until_status(gateway, "/stats", 401)
    assert (await gateway.get("/stats", headers=ann)).status_code == 200

    keys(database, "revoke", "ann")
    await until_status(gateway, "/stats", 401, ann)
    assert (await (await start()).get("/stats")).status_code == 401


async def test_the_key_file_is_followed_beside_named_keys(start, new_key, tmp_path):
    (file := tmp_path / "keys").write_bytes(b"\xef\xbb\xbfold\r\n")
    ann, gateway = new_key("ann"), await start("--api-key-file", file)
    assert (await gateway.get("/stats", headers=bearer("old"))).status_code == 200
    file.write_text("new\n")
    await until_status(gateway, "/stats", 200, bearer("new"))
    assert (await gateway.get("/stats", headers=bearer("old"))).status_code == 401

    file.unlink()
    await until_status(gateway, "/stats", 401, bearer("new"))
    assert (await gateway.get("/stats", headers=ann)).status_code == 200


async def test_a_confined_key_uses_and_sees_only_its_models(start, new_key):
    sdk = FakeClient(model("open", adapters=("mine", "theirs")), model("secret"))
    key = new_key("ann", "--model=open,mine")
    gateway = await start("--alias", "nick=open", "--alias", "hidden=secret", sdk=sdk)
    gateway.headers.update(key)

    assert await gateway.listed() == {"open", "mine", "nick"}
    for path in ("/v1/completions", "/v1/responses", "/v1/messages", "/generate", "/model_details"):
        for name in ("secret", "hidden", "theirs", "open:theirs", "secrett"):
            reply = await gateway.ask(path, model=name, **BODY)
            assert (reply.status_code, "secret" in reply.text) == (403, False), (path, name)
    sneaked = await gateway.ask("/generate", model="open", lora_name="theirs", **BODY)
    assert (sneaked.status_code, sdk.calls) == (403, [])
    for name in ("open", "nick", "mine", "open:mine"):
        assert (await gateway.ask("/generate", model=name, **BODY)).status_code == 200
    for reply in (
        await gateway.get("/stats"),
        await gateway.get("/metrics"),
        await gateway.ask("/worker_get_status"),
    ):
        assert "secret" not in reply.text and "theirs" not in reply.text


async def test_the_server_is_told_each_keys_weight_and_whose_cache_it_shares(start, new_key):
    grouped = [new_key(name, "--cache-group=team") for name in ("bob", "cat")]
    everyone = [new_key("ann", "--weight=3"), new_key("team"), *grouped]

    async def callers(gateway):
        for key in everyone:
            await gateway.post("/generate", json=BODY, headers=key)
        return [call["caller"] for call in gateway.sdk.calls]

    ann, team, bob, cat = await callers(await start())
    assert (ann.name, ann.weight, bob.weight) == ("ann", 3, 1)
    assert bob.cache_scope == cat.cache_scope
    assert len({"", ann.cache_scope, team.cache_scope, bob.cache_scope}) == 4
    assert {each.cache_scope for each in await callers(await start("--share-prefix-cache"))} == {""}


async def test_a_limit_is_a_429_for_that_key_until_its_allowance_refills(
    start, new_key, monkeypatch
):
    ann, bob = (new_key(name, "--requests-per-minute=2") for name in ("ann", "bob"))
    gateway, now = await start(), time.time()
    monkeypatch.setattr(time, "time", lambda: now)
    first, second, third = [await gateway.post("/generate", json=BODY, headers=ann) for _ in "abc"]
    assert [each.status_code for each in (first, second, third)] == [200, 200, 429]
    assert first.headers["x-ratelimit-limit-requests"] == "2"
    assert third.headers["x-ratelimit-remaining-requests"] == "0"
    assert third.headers["x-ratelimit-reset-requests"] == "60s"
    assert third.headers["retry-after"] == "30"
    assert (await gateway.post("/generate", json=BODY, headers=bob)).status_code == 200
    now += 30
    assert (await gateway.post("/generate", json=BODY, headers=ann)).status_code == 200


async def test_only_the_tokens_that_were_used_stay_spent(start, new_key, monkeypatch):
    ann, gateway, now = new_key("ann", "--tokens-per-minute=15"), await start(), time.time()
    monkeypatch.setattr(time, "time", lambda: now)
    gateway.headers.update(ann)
    # Each may come to 7 + 4 tokens, and uses 3.
    replies = [await gateway.ask("/generate", prompt="a", max_tokens=4) for _ in "abc"]
    assert [each.status_code for each in replies] == [200, 200, 429]
    figures = ("x-ratelimit-remaining-tokens", "x-ratelimit-reset-tokens", "retry-after")
    assert [replies[2].headers[name] for name in figures] == ["9", "24s", "8"]
    now += 8
    assert (await gateway.ask("/generate", prompt="a", max_tokens=4)).status_code == 200


@pytest.mark.parametrize(
    ("path", "body", "passing"),
    [
        ("/v1/completions", {"prompt": "a", "max_tokens": 60}, 14),
        ("/v1/chat/completions", {"messages": []}, 15),  # for which the context's 64 are held
        ("/worker_generate", {"prompt": "a", "max_new_tokens": 60, "echo": False}, 14),
        ("/v1/embeddings", {"input": "word " * 200}, 3),
    ],
)
async def test_requests_that_are_open_together_cannot_overdraw(
    start, new_key, monkeypatch, path, body, passing
):
    ann, gateway, now = new_key("ann", "--tokens-per-minute=1000"), await start(), time.time()
    monkeypatch.setattr(time, "time", lambda: now)
    gateway.headers.update(ann)
    gateway.sdk.script = [(go_on := asyncio.Event()).wait, "answer"]
    asked = [asyncio.create_task(gateway.ask(path, **body)) for _ in range(200)]
    await until(lambda: sum(each.done() for each in asked) + gateway.sdk.open_calls == 200)
    go_on.set()
    statuses = Counter(reply.status_code for reply in await asyncio.gather(*asked))
    assert statuses == {200: passing, 429: 200 - passing}


async def test_a_request_beyond_the_whole_allowance_is_told_so(start, new_key):
    ann, gateway = new_key("ann", "--tokens-per-minute=1000"), await start()
    body = {"prompt": ["a"] * 32, "n": 8, "max_tokens": 50}
    reply = await gateway.post("/v1/completions", json=body, headers=ann)
    assert (reply.status_code, reply.headers["x-should-retry"], gateway.sdk.calls) == (
        429,
        "false",
        [],
    )
    assert "may come to 128" in reply.text


async def test_gateways_on_one_database_share_an_allowance(start, new_key):
    ann, one = new_key("ann", "--requests-per-minute=1"), await start()
    assert (await one.post("/generate", json=BODY, headers=ann)).status_code == 200
    await one.stop()
    assert (await (await start()).post("/generate", json=BODY, headers=ann)).status_code == 429


async def test_with_nowhere_to_write_only_the_stateful_routes_fail(monkeypatch):
    monkeypatch.delenv("TRITON_VLLM_DATABASE")
    monkeypatch.setattr("platformdirs.user_data_path", lambda name, **_: Path(os.devnull, name))
    gateway = InProcess()
    async with gateway.gateway.running():
        for path in ("/generate", "/v1/responses", "/generate"):
            assert (await gateway.ask(path, **LEAST.get(path, BODY))).status_code == 200
        for path in ("/usage", "/v1/files", "/v1/batches"):
            assert (await gateway.get(path)).status_code == 503
        assert (await gateway.get("/health")).status_code == 200

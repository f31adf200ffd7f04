"""Changes to a model's files while it serves."""

import asyncio
import json

import pytest

from tests.support.scripted_engine import answer
from tests.unit.backend.harness import ENDLESS

TOKEN = "sixteen characters or more"


@pytest.fixture(autouse=True)
def follow_files(monkeypatch):
    monkeypatch.setenv("TRITON_VLLM_FOLLOW_FILES", "1")


def edit(backend, **changes):
    file = backend.folder / "model.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("on_demand", [False, True])
@pytest.mark.parametrize("gib", [1, 3], ids=["side by side", "one after the other"])
async def test_an_edit_takes_effect_and_fails_no_request(load, monkeypatch, gib, on_demand):
    monkeypatch.setenv("TRITON_VLLM_MAX_MEMORY", "4.88")  # 4 beside vLLM's shared code
    backend = await load(gib=gib, load_seconds=0.05, on_demand=on_demand)
    replies = [await backend.send(text_input="!delay=0.01", stream=True).started()]
    edit(backend, model="another", max_n=1)
    async with asyncio.timeout(30):
        while (await backend.status()).source != "another":
            replies.append(backend.send(text_input="!delay=0.01", stream=True))
            await asyncio.sleep(0.01)
    assert {(await reply).text for reply in replies} == {answer("!delay=0.01")}
    assert "max_n" in (await backend.send(text_input="Hi", sampling_parameters={"n": 2})).error


async def test_a_long_request_holds_up_no_edit(load):
    backend = await load()
    long = await backend.send(**ENDLESS, abort_token=TOKEN).started()
    edit(backend, model="another")
    await backend.until_status(lambda now: now.source == "another")
    assert (await backend.send(text_input="Hi")).error is None and not long.finals
    await backend.send(control={"op": "abort", "tokens": [TOKEN]})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"model": "scr', "not valid JSON"),
        ('{"model": "other", "max_modle_len": 5}', "unknown key 'max_modle_len'"),
        ('{"model": "other", "max_n": "many"}', "max_n must be"),
    ],
)
async def test_a_bad_edit_leaves_what_serves_and_says_why(load, text, cause):
    backend = await load()
    good = (file := backend.folder / "model.json").read_text()
    file.write_text(text)
    status = await backend.until_status(lambda now: cause in now.detail)
    assert (status.state, status.source, status.engine_restarts) == ("serving", "scripted", 0)
    assert (await backend.send(text_input="Hi")).error is None
    file.write_text(good)
    await backend.until_status(lambda now: not now.detail)


async def test_an_edit_that_came_before_its_weights_takes_effect_with_them(load):
    backend = await load()
    (blocker := backend.folder / "refuse_build").touch()
    edit(backend, model="another")
    await backend.until_status(lambda now: "refuses to build" in now.detail)
    assert (await backend.send(text_input="Hi")).error is None
    blocker.unlink()
    await backend.until_status(lambda now: now.source == "another" and not now.detail)


async def test_a_removed_model_drains_and_frees_its_engine_until_it_is_back(load, tmp_path):
    backend = await load(gib=1)
    running = await backend.send(text_input="!delay=0.01", stream=True).started()
    backend.folder.parent.rename(tmp_path / "away")
    await backend.until_status(lambda now: now.state == "draining" and not now.memory_bytes)
    assert (await running).text == answer("!delay=0.01")
    assert "has been removed" in (await backend.send(text_input="Hi")).error
    (tmp_path / "away").rename(backend.folder.parent)
    await backend.until_status(lambda now: now.healthy)
    assert (await backend.send(text_input="Hi")).error is None

"""Changes to adapters that fail, or that the engine was not built for."""

import asyncio
import json
import shutil

import pytest

from tests.support.models import scripted
from tests.support.scripted_engine import answer
from tests.support.weights import hollow_weights
from tests.unit.backend.harness import until


@pytest.fixture(autouse=True)
def follow_files(monkeypatch):
    monkeypatch.setenv("TRITON_VLLM_FOLLOW_FILES", "1")


@pytest.fixture
def save(tmp_path):
    def save(name, weights="weights", **config):
        (folder := tmp_path / name).mkdir()
        (folder / "adapter_config.json").write_text(json.dumps({"r": 8} | config))
        (folder / "adapter_model.safetensors").write_bytes(hollow_weights(weights))
        return str(folder)

    return save


def point(backend, **adapters):
    (draft := backend.folder / "draft").write_text(json.dumps(adapters))
    draft.replace(backend.folder / "multi_lora.json")


async def ask(backend, name="sql"):
    reply = await backend.send(
        text_input="Hi", stream=True, sampling_parameters={"lora_name": name}
    )
    return reply.error or reply.text


@pytest.mark.parametrize("on_demand", [False, True])
@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, "does not exist"),
        ({"use_dora": True}, "its use_dora is True"),
        ({"r": 1024}, "its rank is 1024"),
        ({"kills_engine": True}, "failed each time"),
    ],
)
async def test_the_last_good_weights_serve_on_until_a_change_is_mended(
    load, save, config, cause, on_demand
):
    model = scripted({"sql": save("good")}, on_demand=on_demand, final_flag_delay=0)
    backend = await load(model=model)
    assert await ask(backend) == answer("Hi", lora="sql")
    before = (await backend.status()).fingerprints["sql"]

    point(backend, sql=save("bad", "other", **config) if config else "mistyped")
    async with asyncio.timeout(30):
        while cause not in (await backend.status()).adapter_faults.get("sql", ""):
            await ask(backend)  # some faults show only to an engine that is awake
    (backend.folder / "model.json").write_text(
        json.dumps(model.settings | {"model": "scripted", "max_n": 2})
    )
    await until(lambda: backend.instance.service.settings.max_n == 2)
    assert await ask(backend) == answer("Hi", lora="sql")
    status = await backend.status()
    assert (status.fingerprints["sql"], status.broken_adapters) == (before, ())
    assert cause in status.adapter_faults["sql"]

    point(backend, sql=save("mended", "new"))
    status = await backend.until_status(lambda now: not now.adapter_faults)
    assert status.fingerprints["sql"] != before


@pytest.mark.parametrize(
    "config",
    [
        {"use_dora": True},
        {"peft_type": "IA3"},
        {"bias": "lora_only"},
        {"modules_to_save": ["lm_head"]},
        {"init_lora_weights": "pissa_niter_4"},
        {"trainable_token_indices": [1]},
        {"use_something_new": True},
    ],
    ids=lambda config: min(config),
)
async def test_what_cannot_be_served_is_named_even_while_the_model_sleeps(
    load, save, config, caplog
):
    caplog.set_level("INFO")
    backend = await load(model=scripted({"sql": save("bad", **config)}, on_demand=True))
    assert f"its {min(config)} is" in await ask(backend)
    assert "is loaded" not in caplog.text and (await backend.status()).state == "sleeping"


async def test_no_request_fails_while_its_versions_folder_goes(load, save, monkeypatch):
    monkeypatch.delenv("TRITON_VLLM_FOLLOW_FILES")  # so that it does not drain
    backend = await load(model=scripted({"sql": save("good")}, final_flag_delay=0))
    shutil.rmtree(backend.folder)
    for _ in range(10):
        await asyncio.sleep(0.01)
        assert await ask(backend) == answer("Hi", lora="sql")


async def test_deleting_the_table_alone_removes_its_adapters(load, save):
    backend = await load(model=scripted({"sql": save("good")}, final_flag_delay=0))
    (backend.folder / "multi_lora.json").unlink()
    await backend.until_status(lambda now: not now.adapters)
    assert "is unknown" in await ask(backend)

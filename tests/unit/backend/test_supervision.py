"""Engines that die, stall, hang as they load, or are only slow."""

import asyncio

import pytest

from tests.support.models import scripted
from tests.support.scripted_engine import answer
from tests.support.weights import hollow_weights
from tests.unit.backend.harness import ENDLESS
from triton_vllm_protocol.errors import Reason
from triton_vllm_protocol.requests import Generate
from triton_vllm_server.backend.lifecycle.watchdog import EngineFailure


async def test_a_death_ends_every_kind_of_request_alike(load):
    backend = await load()
    plain = await backend.send(**ENDLESS).started()
    carried = await backend.carry(Generate(["!die"]))
    assert (await plain).error == carried.events[-1].error
    assert plain.error == "UNAVAILABLE: the engine stopped: its process died"
    assert carried.events[-1].reason == Reason.ENGINE_STOPPED
    await backend.until_status(lambda now: now.healthy and now.engine_restarts == 1)
    assert (await backend.send(text_input="Hi", stream=True)).text == answer("Hi")


async def test_a_first_compile_is_no_stall_but_a_freeze_is(load):
    compiles, freezes = [await load(name, stall_timeout=1) for name in "ab"]
    slow, stuck = compiles.send(text_input="!compile=1.8"), freezes.carry(Generate(["!stall"]))
    assert (await slow).error is None
    ending = (await stuck).events[-1]
    assert "no progress for 1 s (stall_timeout)" in ending.error
    assert ending.reason == Reason.ENGINE_STALLED


async def test_a_crash_loop_backs_off_and_says_why(load):
    backend = await load()
    (blocker := backend.folder / "refuse_build").touch()
    await backend.send(text_input="!die")
    status = await backend.until_status(lambda now: "failures in a row; next try" in now.detail)
    assert status.state == "recovering"
    refused = await backend.send(text_input="Hi")
    assert refused.error.startswith("UNAVAILABLE: ") and "refuses to build" in refused.error
    blocker.unlink()
    await backend.until_status(lambda now: now.healthy)
    assert (await backend.send(text_input="Hi")).error is None


async def test_a_first_load_that_hangs_fails(load):
    model = scripted(load_timeout=0.05)
    model.files["hang_build"] = ""
    with pytest.raises(EngineFailure, match=r"no progress for 0.05 s \(load_timeout\)"):
        await load(model=model)


async def test_a_rebuild_that_hangs_is_given_up_but_not_one_that_downloads(load):
    backend = await load(load_timeout=0.1)
    (marker := backend.folder / "hang_build").write_text("downloading")
    await backend.send(text_input="!die")
    await asyncio.sleep(0.4)
    assert (await backend.status()).detail == "its process died"
    marker.write_text("")
    await backend.until_status(lambda now: "load_timeout" in now.detail)
    marker.unlink()
    await backend.until_status(lambda now: now.healthy)


@pytest.mark.parametrize("on_demand", [False, True])
async def test_an_adapter_that_kills_the_engine_is_set_aside(load, tmp_path, on_demand):
    (tmp_path / "adapter_config.json").write_text('{"kills_engine": true}')
    (tmp_path / "adapter_model.safetensors").write_bytes(hollow_weights())
    backend = await load(on_demand=on_demand)
    (backend.folder / "multi_lora.json").write_text(f'{{"poison": "{tmp_path}"}}')
    await backend.until_status(lambda now: now.adapters or now.broken_adapters)
    async with asyncio.timeout(30):
        while (await backend.send(text_input="Hi")).error:
            await asyncio.sleep(0.01)
    assert (await backend.status()).broken_adapters == ("poison",)

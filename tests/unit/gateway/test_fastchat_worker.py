"""The worker's flags, and its registration. FastChat's real controller is an extended test."""

import asyncio
import json

import pytest

from tests.gateway.controller import fake_controller
from tests.gateway.process import split_frames
from tests.unit.gateway.fakes import FakeClient, InProcess, forever, model, until
from triton_vllm_gateway.dialects.fastchat import registration

CONV = {"name": "mine", "roles": ["Q", "A"], "sep_style": 1, "sep": "\n"}


@pytest.fixture
def controller():
    with fake_controller() as running:
        yield running


async def test_it_registers_again_when_forgotten_and_when_a_name_is_added(controller, monkeypatch):
    monkeypatch.setattr(registration, "HEARTBEAT_SECONDS", 0.001)
    gateway, name = InProcess(), {"worker_name": "http://worker"}
    status = (await gateway.post("/worker_get_status")).json()
    registered = ("/register_worker", name | {"check_heart_beat": True, "worker_status": status})
    heartbeat = ("/receive_heart_beat", name | {"queue_length": 0})
    staying = registration.stay_registered(controller.url, "http://worker", gateway.fastchat.status)
    task = asyncio.create_task(staying)

    await until(lambda: len(controller.posts) >= 3)
    assert controller.posts[:3] == [registered, heartbeat, registered]
    controller.knows_worker = True
    await until(lambda: controller.posts[-2:] == [heartbeat, heartbeat])
    gateway.sdk.statuses["late"] = model("late")
    await until(lambda: "'late'" in str(controller.posts))
    task.cancel()


async def test_frames_keep_the_interval():
    gateway = InProcess("--stream-interval", 4)
    gateway.sdk.script = ["a"] * 11
    frames = split_frames((await gateway.ask("/worker_generate_stream")).content)
    assert [frame["usage"]["completion_tokens"] for frame in frames] == [1, 5, 9, 11]


async def test_a_given_template_holds_for_its_model_and_that_models_adapters(tmp_path):
    (tmp_path / "conv.json").write_text(json.dumps(CONV))
    sdk = FakeClient(model("vllm_model"), model("other", adapters=("delta",)))
    gateway = InProcess("--conv-template", f"other={tmp_path / 'conv.json'}", sdk=sdk)
    conv = (await gateway.ask("/worker_get_conv_template", model="delta")).json()["conv"]
    assert conv | CONV == conv
    assert (await gateway.ask("/worker_get_conv_template")).json()["conv"]["name"] == "vllm_model"


async def test_requests_beyond_the_limit_wait_and_are_counted():
    gateway = InProcess("--limit-worker-concurrency", 1)
    gateway.sdk.script = [forever]
    _, caller = gateway.call("/worker_generate_stream")
    await until(lambda: gateway.sdk.open_calls)
    waiting = asyncio.create_task(gateway.ask("/worker_generate"))
    while (await gateway.fastchat.status())["queue_length"] < 2:
        assert not waiting.done()
    assert gateway.sdk.open_calls == 1

    gateway.sdk.script = ["done"]
    caller.put_nowait({"type": "http.disconnect"})
    assert (await waiting).json()["text"] == "done"
    assert (await gateway.fastchat.status())["queue_length"] == 0

import json

import pytest

from tests.gateway.process import Gateway
from tests.support.scripted_engine import answer
from tests.support.waiting import wait_until
from tests.support.weights import adapter


@pytest.fixture(scope="module")
def named(scripted_server):
    with Gateway(scripted_server.grpc, "--alias", "best=other:gamma") as running:
        yield running


def listed(gateway):
    return {card["id"] for card in gateway.http.get("/v1/models").json()["data"]}


def test_an_adapter_of_two_models_needs_its_full_name(named):
    assert listed(named) == {
        "vllm_model",
        "other",
        "vllm_model:gamma",
        "other:gamma",
        "delta",
        "best",
    }
    for name, lora in (("other:gamma", "gamma"), ("best", "gamma"), ("other:delta", "delta")):
        assert named.json("/generate", model=name, prompt="a")["text"] == answer("a", 16, lora)
    reply = named.post("/generate", model="gamma", prompt="a")
    assert reply.status_code == 404
    assert "use other:gamma or vllm_model:gamma" in reply.text


def test_adapters_come_and_go_live(named, scripted_server, tmp_path):
    table = scripted_server.version_folder("other") / "multi_lora.json"
    before = table.read_text()
    added = {"new": str(adapter("delta")), "broken": str(tmp_path / "missing")}
    try:
        table.write_text(json.dumps(json.loads(before) | added))
        wait_until(lambda: named.post("/generate", model="new", prompt="a").is_success)
        assert listed(named) & added.keys() == {"new"}
        broken = named.post("/generate", model="broken", prompt="a")
        assert (broken.status_code, "broken" in broken.text) == (500, True)
    finally:
        table.write_text(before)
        wait_until(lambda: "new" not in listed(named))
    assert named.post("/generate", model="new", prompt="a").status_code == 404

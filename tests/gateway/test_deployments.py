"""Two deployments on the default database, before different weights of one name."""

import json
import re

import pytest

from tests.gateway.process import Gateway
from tests.support import weights
from tests.support.endpoints import Endpoints
from tests.support.models import EXACT, tiny
from tests.support.server import Server
from tests.support.waiting import wait_until

BODY = {"model": "vllm_model", "prompt": "a", "max_tokens": 8, "temperature": 0}


@pytest.fixture(scope="module")
def servers():
    one, other = (
        Server(
            {"vllm_model": tiny(model=weights.tiny_weights(seed), **EXACT)},
            env={"OMP_NUM_THREADS": "1"},
        )
        for seed in (0, 1)
    )
    with one, other:
        yield one, other


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_VLLM_DATABASE")
    return lambda server, *flags: Gateway(server.grpc, *flags, env={"XDG_DATA_HOME": str(tmp_path)})


def submit(gateway, count, **body):
    bodies = (BODY | body | {"seed": id} for id in range(count))  # so that each is sent
    lines = ({"custom_id": str(e["seed"]), "url": "/generate", "body": e} for e in bodies)
    with gateway.openai() as client:
        file = client.files.create(file="\n".join(map(json.dumps, lines)).encode(), purpose="batch")
        return client.batches.create(
            input_file_id=file.id, endpoint="/generate", completion_window="24h"
        ).id


def shown(gateway, batch):
    return gateway.http.get(f"/v1/batches/{batch}").json()


def texts(gateway, batch):
    wait_until(lambda: shown(gateway, batch)["status"] in ("completed", "failed"), timeout=180)
    content = gateway.http.get(f"/v1/files/{shown(gateway, batch)['output_file_id']}/content").text
    return [json.loads(line)["response"]["body"]["text"] for line in content.splitlines()]


def test_each_reaches_only_its_own_data(servers, start):
    with start(servers[0]) as own, start(servers[1]) as other:
        batch = submit(own, 1)
        response = own.json("/v1/responses", input="a", max_output_tokens=2)["id"]
        file = shown(own, batch)["input_file_id"]
        for path in (
            f"/v1/files/{file}/content",
            f"/v1/batches/{batch}",
            f"/v1/responses/{response}",
        ):
            assert (own.http.get(path).status_code, other.http.get(path).status_code) == (200, 404)
        for path in ("/v1/files", "/v1/batches", "/usage"):
            assert own.http.get(path).json()["data"] and not other.http.get(path).json()["data"]
        assert (
            other.post("/v1/responses", input="b", previous_response_id=response).status_code == 400
        )
        assert other.post(f"/v1/batches/{batch}/cancel").status_code == 404
    with start(servers[1]) as other:
        name = wait_until(lambda: re.search(r"stored data of another: '(\w+)'", other.log))[1]
    with start(servers[1], "--deployment", name) as renamed:
        assert renamed.http.get(f"/v1/responses/{response}").status_code == 200


@pytest.mark.extended
def test_a_batch_waits_for_its_own_deployment_through_a_restart_on_other_ports(servers, start):
    with start(servers[1]) as other:
        with start(servers[0]) as own:
            expected = own.json("/generate", **BODY)["text"]
            assert expected != other.json("/generate", **BODY)["text"]
            batch = submit(own, 3000)
            wait_until(lambda: shown(own, batch)["request_counts"]["completed"])
        servers[0].stop()
        Endpoints.__init__(servers[0], servers[0].model_names)
        servers[0].start()
        assert servers[1].status().generated_tokens == 8
        with start(servers[0]) as own:
            assert texts(own, batch) == [expected] * 3000


def test_a_batch_ends_with_what_it_has_when_its_weights_change(servers, start):
    settings = servers[1].version_folder() / "model.json"
    with start(servers[1]) as gateway:
        expected = gateway.json("/generate", **BODY | {"max_tokens": 32})["text"]
        batch = submit(gateway, 50_000, max_tokens=32)
        wait_until(lambda: shown(gateway, batch)["request_counts"]["completed"])
        settings.write_text(
            json.dumps(json.loads(settings.read_text()) | {"model": str(weights.tiny_weights())})
        )
        assert set(texts(gateway, batch)) == {expected}
        assert shown(gateway, batch)["errors"]["data"][0]["code"] == "model_changed"

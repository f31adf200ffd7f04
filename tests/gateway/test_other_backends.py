"""Our model among others in one Triton."""

import asyncio
from contextlib import closing, suppress

import pytest

from tests.gateway.process import Gateway
from tests.support.scripted_engine import answer
from tests.support.server import Model, Server, scripted

MODEL_PY = """
class TritonPythonModel:
    def execute(self, requests):
        raise NotImplementedError
"""
ENSEMBLE = """
platform: "ensemble"
input [{ name: "text_input" data_type: TYPE_STRING dims: 1 }]
input [{ name: "sampling_parameters" data_type: TYPE_STRING dims: 1 }]
input [{ name: "exclude_input_in_output" data_type: TYPE_BOOL dims: 1 }]
output [{ name: "text_output" data_type: TYPE_STRING dims: -1 }]
ensemble_scheduling { step [{
  model_name: "vllm_model" model_version: -1
  input_map { key: "text_input" value: "text_input" }
  input_map { key: "sampling_parameters" value: "sampling_parameters" }
  input_map { key: "exclude_input_in_output" value: "exclude_input_in_output" }
  output_map { key: "text_output" value: "text_output" }
}] }
"""


def python_model(input_name):
    config = f"""
    backend: "python"
    input [{{ name: "{input_name}" data_type: TYPE_STRING dims: 1 }}]
    output [{{ name: "label" data_type: TYPE_STRING dims: 1 }}]
    instance_group [{{ kind: KIND_CPU }}]
    """
    return Model(None, model_py=MODEL_PY, config=config)


@pytest.fixture(scope="module")
def server():
    models = {
        "vllm_model": scripted(),
        "adder": python_model("numbers"),
        "classifier": python_model("text_input"),
        "pipeline": Model(None, model_py=None, config=ENSEMBLE),
    }
    with Server(models) as running:
        yield running


@pytest.fixture
def gateway(server):
    with Gateway(server.grpc) as running:
        yield running


def test_only_language_models_are_offered(gateway):
    health, models, stats = map(gateway.http.get, ("/health", "/v1/models", "/stats"))
    assert [reply.status_code for reply in (health, models, stats)] == [200] * 3
    assert [card["id"] for card in models.json()["data"]] == ["pipeline", "vllm_model"]
    assert list(stats.json()["models"]) == ["pipeline", "vllm_model"]
    assert gateway.post("/generate", model="adder", prompt="a").status_code == 404
    assert gateway.json("/generate", model="pipeline", prompt="a")["text"] == answer("a", 16)


async def test_health_checks_open_no_connections(server):
    connections = []

    async def pipe(reader, writer):
        with closing(writer), suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def forward(reader, writer):
        connections.append(writer)
        from_triton, to_triton = await asyncio.open_connection("127.0.0.1", server.grpc_port)
        await asyncio.gather(pipe(reader, to_triton), pipe(from_triton, writer))

    def check_health(port):
        with Gateway(f"127.0.0.1:{port}") as gateway:
            return {gateway.http.get("/health").status_code for _ in range(40)}

    async with await asyncio.start_server(forward, "127.0.0.1", 0) as proxy:
        statuses = await asyncio.to_thread(check_health, proxy.sockets[0].getsockname()[1])
    # One for each model and one for the list, and a few tries at the model that takes no text.
    assert len(connections) < 30
    assert statuses == {200}

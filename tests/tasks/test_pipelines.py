"""Ensembles and other backends' models through the gateway, over the scripted engine."""

import json
import struct
import subprocess

import pytest

from tests.gateway.process import Gateway, split_events
from tests.support.runtime import command
from tests.support.scripted_engine import answer
from tests.support.server import Model, Server, scripted

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]

PYTHON = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        arrays = [each.inputs()[0].as_numpy() for each in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("{}", {})]) for array in arrays]
"""
WRAPPED = """
platform: "ensemble"
input [{ name: "text_input" data_type: TYPE_STRING dims: 1 }]
output [{ name: "text_output" data_type: TYPE_STRING dims: -1 }]
ensemble_scheduling { step [
  { model_name: "prefix" model_version: -1
    input_map { key: "text_input" value: "text_input" }
    output_map { key: "text_output" value: "inner" } },
  { model_name: "vllm_model" model_version: -1
    input_map { key: "text_input" value: "inner" }
    output_map { key: "text_output" value: "text_output" } }
] }
"""


def python_model(takes, gives, datatype, expression):
    config = f"""
    backend: "python"
    input [{{ name: "{takes}" data_type: TYPE_{datatype} dims: -1 }}]
    output [{{ name: "{gives}" data_type: TYPE_{datatype} dims: -1 }}]
    instance_group [{{ kind: KIND_CPU }}]
    """
    return Model(None, model_py=PYTHON.format(gives, expression), config=config)


@pytest.fixture(scope="module")
def server():
    models = {
        "vllm_model": scripted(["gamma"]),
        "prefix": python_model("text_input", "text_output", "STRING", "b'Secret: ' + array"),
        "double": python_model("x", "y", "INT32", "2 * array"),
        "wrapped": Model(None, model_py=None, config=WRAPPED),
    }
    with Server(models, flags=["--drain-timeout", "1"]) as running:
        yield running


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return f"--database={tmp_path_factory.mktemp('keys')}/gateway.db"


@pytest.fixture(scope="module")
def keys(database):
    def add(*words):
        line = [command("llm-gateway"), "keys", "add", database, *words]
        return {"x-api-key": subprocess.check_output(line, text=True).strip()}

    return {"free": add("free"), "confined": add("confined", "--model=vllm_model")}


@pytest.fixture(scope="module")
def gateway(server, database, keys):
    with Gateway(server.grpc, database) as running:
        running.http.headers.update(keys["free"])
        yield running


def test_an_ensembles_inner_prompt_stays_inside(gateway):
    expected, body = answer("Secret: Hello", 5), {"model": "wrapped", "max_tokens": 5}
    assert gateway.json("/generate", prompt="Hello", **body)["text"] == expected
    whole = gateway.json(COMPLETIONS, prompt="Hello", **body)
    assert whole["choices"][0]["text"] == expected and "usage" not in whole
    *chunks, done = split_events(gateway.post(CHAT, messages=HELLO, stream=True, **body).content)
    assert "".join(each["choices"][0]["delta"].get("content", "") for each in chunks) == expected
    assert (chunks[-1]["choices"][0]["finish_reason"], done) == ("stop", "[DONE]")


def test_a_longer_chat_arrives_as_a_transcript(gateway):
    messages = [{"role": "system", "content": [{"type": "text", "text": "Be brief."}]}, *HELLO]
    reply = gateway.json(CHAT, model="prefix", messages=messages, n=1, user="kim")
    said = "Secret: System: Be brief.\nUser: Hello\nAssistant:"
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": said, "refusal": None}


@pytest.mark.parametrize(
    ("model", "path", "body", "word"),
    [
        ("wrapped", CHAT, {"tools": [{"function": {"name": "f"}}]}, "tools"),
        ("wrapped", CHAT, {"logprobs": True}, "logprobs"),
        ("wrapped", CHAT, {"lora_name": "gamma"}, "lora_name"),
        ("wrapped", CHAT, {"temperature": "hot"}, "temperature"),
        ("wrapped", CHAT, {"messages": [{"role": "user", "content": [{}]}]}, "messages[0]"),
        (
            "wrapped",
            "/v1/responses",
            {"input": "a", "reasoning": {"effort": "low"}},
            "reasoning_effort",
        ),
        ("prefix", CHAT, {"temperature": 0}, "cannot honour temperature"),
    ],
)
def test_what_a_pipeline_cannot_honour_is_named(gateway, model, path, body, word):
    reply = gateway.post(path, **{"model": model, "messages": HELLO} | body)
    assert reply.status_code == 400 and word in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "field"),
    [(COMPLETIONS, "prompt"), ("/v2/models/wrapped/generate_stream", "text_input")],
)
def test_hanging_up_frees_an_ensembles_engine(server, gateway, path, field):
    model = {"model": "wrapped"} if path == COMPLETIONS else {}
    body = {field: "!delay=0.1", "max_tokens": 9000, "ignore_eos": True, "stream": True}
    with gateway.stream(path, **body, **model) as pieces:
        next(pieces)
        assert server.status().open_requests == 1
    server.assert_idle("vllm_model")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("vllm_model/generate", {"text_input": "a b", "parameters": {"max_tokens": 3}}),
        ("double/versions/1/generate", {"x": [1, 2]}),
        (
            "double/infer",
            {"id": "7", "inputs": [{"name": "x", "datatype": "INT32", "shape": [1], "data": [4]}]},
        ),
        ("double", None),
    ],
)
def test_tritons_routes_answer_as_triton_does(server, gateway, path, body):
    def ask(origin):
        method = "POST" if body else "GET"
        return gateway.http.request(method, f"{origin}/v2/models/{path}", json=body)

    assert ask(gateway.url).raise_for_status().json() == ask(server.http).json()


def test_binary_tensors_go_both_ways_as_in_triton(server, gateway):
    tensor = {
        "name": "x",
        "datatype": "INT32",
        "shape": [3],
        "parameters": {"binary_data_size": 12},
    }
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    length = "Inference-Header-Content-Length"
    sent = {"content": head + struct.pack("<3i", 1, 2, 3), "headers": {length: str(len(head))}}

    def ask(origin):
        reply = gateway.http.post(f"{origin}/v2/models/double/infer", **sent)
        end = int(reply.headers[length])
        return json.loads(reply.content[:end])["outputs"], struct.unpack("<3i", reply.content[end:])

    outputs, values = ask(gateway.url)
    assert (outputs, values) == ask(server.http) and values == (2, 4, 6)


@pytest.mark.parametrize(
    ("path", "body", "status", "word"),
    [
        ("double/generate", {"x": [1.5]}, 400, "INT32"),
        ("double/generate", {}, 400, "input"),
        ("double/infer", {"inputs": 3}, 400, "inputs"),
        ("double/versions/9/generate", {"x": [1]}, 404, "version"),
        ("double/versions/new/generate", {"x": [1]}, 404, "version"),
        ("triple/generate", {"x": [1]}, 404, "triple"),
        ("vllm_model/generate", {"control": "{}"}, 400, "control"),
        ("vllm_model/generate", {"text_input": "a", "caller": "kim"}, 400, "caller"),
        ("vllm_model/generate", {"text_input": "a", "top_p": 7}, 400, "top_p"),
    ],
)
def test_bad_calls_are_named(gateway, path, body, status, word):
    reply = gateway.post(f"/v2/models/{path}", **body)
    assert reply.status_code == status and word in reply.json()["error"], reply.text


def test_no_administrative_route_is_relayed(gateway):
    model = ("config", "stats", "trace/setting")
    paths = [f"/v2/models/double/{each}" for each in model]
    paths += ["/v2/repository/index", "/v2/repository/models/double/unload", "/v2/logging"]
    paths += ["/v2/systemsharedmemory/status", "/v2/trace/setting"]
    replies = [gateway.http.request(how, path) for path in paths for how in ("GET", "POST")]
    assert {reply.status_code for reply in replies} == {404}


def test_tritons_routes_keep_to_a_keys_models_and_count_its_tokens(gateway, keys):
    def ask(model, headers=keys["confined"], **fields):
        body = {"text_input": "a b c", "max_tokens": 4} | fields
        return gateway.http.post(f"/v2/models/{model}/generate", json=body, headers=headers)

    assert ask("vllm_model", {"x-api-key": "wrong"}).status_code == 401
    assert gateway.http.get("/v2/models/double", headers=keys["confined"]).status_code == 403
    adapter = {"lora_name": "gamma"}
    refused = [ask("wrapped"), ask("vllm_model", **adapter)]
    refused.append(ask("vllm_model", sampling_parameters=json.dumps(adapter)))
    assert [reply.status_code for reply in refused] == [403] * 3
    assert ask("vllm_model").json().keys() == {"model_name", "model_version", "text_output"}
    (row,) = gateway.http.get("/usage", headers=keys["confined"]).json()["data"]
    assert (row["requests"], row["prompt_tokens"], row["completion_tokens"]) == (1, 3, 4)

"""The gateway's gRPC port, over a scripted engine: keys, names, endings and faults."""

import asyncio
import os
import re
import subprocess

import grpc
import msgspec
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.batch.support import Folder
from tests.gateway.process import Gateway
from tests.support.keys import add_key, bearer, keys
from tests.support.plain import CHANNEL_OPTIONS, PlainClient, build_request, read_outputs
from tests.support.runtime import command
from tests.support.scripted_engine import answer
from tests.support.server import Server, scripted
from tests.support.waiting import eventually
from triton_vllm_client import (
    TLS,
    Client,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
    Retry,
)
from triton_vllm_protocol.uploads import Order, sign

SLOW = {"text_input": "a !delay=0.05", "stream": True, "sampling_parameters": {"max_tokens": 9999}}


@pytest.fixture(scope="module")
def server():
    models = {"vllm_model": scripted(["gamma", "delta"]), "spare": scripted(model="spare")}
    with Server(models | {"embedder": scripted(runner="pooling")}) as running:
        yield running


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    return tmp_path_factory.mktemp("grpc") / "gateway.db"


@pytest.fixture(scope="module")
def admin(db):
    return add_key(db, "root", "--admin")


@pytest.fixture(scope="module")
def door(server, db, admin):
    flags = ("--grpc-port", 0, "--database", db, "--alias", "tuned=gamma", "--access-log")
    with Gateway(server.grpc, *flags, "--max-body-bytes", 1 << 20) as running:
        yield running


@pytest.fixture
def stub(door):
    with grpc.insecure_channel(door.grpc, CHANNEL_OPTIONS) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def used(door, key):
    rows = door.http.get("/usage", headers=bearer(key)).json()["data"]
    return {row["model"]: (row["requests"], row["completion_tokens"]) for row in rows}


def code_of(call, *arguments, key=None):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, metadata=[*bearer(key).items()] if key else [])
    return caught.value.code().name


async def test_a_plain_client_gets_what_triton_gives_and_is_counted(server, door, db):
    key = add_key(db, "plain")
    flags = dict.fromkeys(("return_finish_reason", "return_num_output_tokens"), True)
    asked = [
        {"text_input": "a", "sampling_parameters": {"n": 2, "max_tokens": "5"}, **flags},
        {"messages": [{"role": "user", "content": "é"}], "parameters": {"max_tokens": 3}},
        {"text_input": "a", "sampling_parameters": {"lora_name": "gamma", "max_tokens": 4}},
        {"model": "embedder", "embedding_request": {"input": "a"}},
        {"text_input": "a", "sampling_parameters": {"temperature": -1}},
        {"text_input": "a", "sampling_parameters": {"lora_name": "gama"}},
        {"text_input": "a", "input_token_ids": [1]},
    ]
    async with PlainClient(server.grpc) as direct, PlainClient(door.grpc, key=key) as relayed:
        for fields in asked:
            ours, tritons = [await each.send(**fields).closed() for each in (relayed, direct)]
            assert (ours.responses, ours.errors, ours.finals) == (
                tritons.responses,
                tritons.errors,
                1,
            )
        assert (await relayed.ask(text_input="b", stream=True)).text == answer("b")
    assert used(door, key) == {
        "vllm_model": (3, 33),
        "vllm_model:gamma": (1, 4),
        "embedder": (1, 0),
    }
    assert "'GRPC infer' 200" in door.log and "key=plain" in door.log


async def test_a_bad_request_is_named_and_leaves_its_stream_working(door, admin):
    async with PlainClient(door.grpc, key=admin) as client:
        for fields, words in [
            ({"model": "vlm_model", "text_input": "a"}, "NOT_FOUND: .*did you mean 'vllm_model'"),
            ({"text_inpt": "a", "datatypes": {"text_inpt": "BYTES"}}, "did you mean 'text_input'"),
            ({"text_input": 5, "datatypes": {"text_input": "INT32"}}, "datatype BYTES"),
            ({"text_input": "a", "outputs": ["text"]}, "no output 'text'"),
            ({"messages": [5]}, "INVALID_ARGUMENT"),
            ({"carrier": b"\xc1"}, "carrier is malformed"),
        ]:
            call = await client.send(**fields).closed()
            assert re.search(words, call.error) and call.finals == 1, call.error
        assert (await client.ask(text_input="a", stream=True)).text == answer("a")


def test_only_health_needs_no_key_and_nothing_administrative_is_relayed(door, stub, admin):
    assert stub.ServerLive(service_pb2.ServerLiveRequest()).live
    assert stub.ServerReady(service_pb2.ServerReadyRequest()).ready
    request = build_request("vllm_model", "1", text_input="a")
    assert code_of(stub.ModelInfer, request) == "UNAUTHENTICATED"
    assert code_of(stub.ModelInfer, request, key="sk-guess") == "UNAUTHENTICATED"
    relayed = ("ServerLive", "ServerReady", "ServerMetadata", "ModelReady", "ModelMetadata")
    relayed += ("ModelStatistics", "ModelInfer", "ModelStreamInfer")
    for method in service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods:
        if method.name not in relayed:
            empty = getattr(service_pb2, method.input_type.name)()
            assert code_of(getattr(stub, method.name), empty, key=admin) == "PERMISSION_DENIED"
    with grpc.insecure_channel(door.grpc, CHANNEL_OPTIONS) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        for name in ("", "inference.GRPCInferenceService"):
            reply = check(health_pb2.HealthCheckRequest(service=name))
            assert reply.status == reply.SERVING


def test_a_unary_call_gives_one_response_or_a_status(stub, admin):
    metadata = [*bearer(admin).items()]
    reply = stub.ModelInfer(build_request("tuned", "7", text_input="a"), metadata=metadata)
    assert read_outputs(reply) == {"text_output": ["a" + answer("a", lora="gamma")]}
    assert (reply.id, reply.model_name) == ("7", "gamma")
    for model, fields, code in [
        ("nothing", {}, "NOT_FOUND"),
        ("vllm_model", {"stream": True}, "INVALID_ARGUMENT"),
    ]:
        request = build_request(model, "1", text_input="a !delay=0.01", **fields)
        assert code_of(stub.ModelInfer, request, key=admin) == code


async def test_cancels_and_aborts_free_the_engine_and_never_reach_triton(server, door, admin, db):
    token = {"control": {"op": "abort", "tokens": ["t" * 16]}}
    async with PlainClient(door.grpc, key=admin) as client:
        aborted = await client.send(**SLOW, abort_token="t" * 16).started()
        async with PlainClient(door.grpc, key=add_key(db, "stranger")) as stranger:
            await stranger.ask(**token)
        seen = len(aborted.responses)
        await aborted.until(lambda: aborted.ended or len(aborted.responses) > seen + 3)
        assert not aborted.ended
        async with PlainClient(door.grpc, key=admin) as own:
            await own.ask(**token)
        assert (await aborted.result()).error.startswith("CANCELLED")
        await asyncio.gather(*(client.send(**SLOW).started() for _ in range(20)))
        client.cancel()
    server.assert_idle()
    assert server.metric("nv_inference_request_failure", model="vllm_model", reason="CANCELED") == 0


async def test_the_sdk_takes_its_key_and_sees_only_what_that_may_use(door, db, monkeypatch):
    async with Client(door.grpc) as stranger:
        with pytest.raises(PermissionDeniedError, match="TRITON_VLLM_API_KEY"):
            await stranger.generate("a")
    monkeypatch.setenv("TRITON_VLLM_API_KEY", add_key(db, "confined", "--model", "tuned"))
    async with Client(door.grpc) as client:
        assert await client.models() == ["tuned", "vllm_model"]
        assert (await client.status()).adapters == ("gamma",)
        for address in ({"lora": "gamma"}, {"model": "tuned"}):
            assert (await client.generate("a", **address)).text == answer("a", lora="gamma")
        for address in ({}, {"lora": "delta"}, {"model": "spare"}, {"model": "nothing"}):
            with pytest.raises(PermissionDeniedError, match="only these models: tuned"):
                await client.generate("a", **address)


async def test_limits_hold_for_each_request_and_so_does_a_revocation(door, db):
    key = add_key(db, "brief", "--requests-per-minute", 3)
    async with Client(door.grpc, api_key=key, retry=Retry(max_wait=0)) as client:
        running = client.stream("a !delay=0.1", max_tokens=60)
        async with running:
            await anext(running)
            with pytest.raises(InvalidArgumentError, match="--max-body-bytes"):
                await client.generate("a" * (4 << 20))
            with pytest.raises(NotFoundError, match="no model 'nothing'"):
                await client.generate("a", model="nothing")
            await asyncio.gather(client.generate("a"), client.generate("a"))
            with pytest.raises(ResourceExhaustedError, match="3 requests a minute"):
                await client.generate("a")
            keys(db, "revoke", "brief")
            await eventually(
                lambda: door.http.get("/usage", headers=bearer(key)).status_code == 401
            )
            with pytest.raises(PermissionDeniedError):
                await client.generate("a")
            assert [chunk async for chunk in running][-1].finish_reason == "length"


async def test_no_caller_uploads_an_adapter_by_either_port(server, door, admin):
    forged = sign(
        Order("evil", "ab", 2e9, {"adapter_config.json": 2}), "a guess of some length", "vllm_model"
    )
    for url, words in ((server.grpc, "not signed with"), (door.grpc, "/admin routes")):
        async with PlainClient(url, key=admin) as client:
            error = (await client.ask(control=msgspec.json.encode(forged))).error
        assert error.startswith("PERMISSION_DENIED") and words in error
    assert server.status().uploads == {}


def test_a_job_stops_at_its_keys_budget_and_resumes_once_that_is_raised(door, db, admin, tmp_path):
    key = add_key(db, "jobs", "--tokens-per-month", 300)
    job, env = Folder(tmp_path, door.grpc), os.environ | {"TRITON_VLLM_API_KEY": key}
    prompts = job.prompts([f"row {number}" for number in range(60)])
    flags = (
        "--input-prompts=prompts.txt",
        "--results-file=out.jsonl",
        "--max-tokens=10",
        "--resume",
    )
    assert "300 tokens a month" in job.run(*flags, "--concurrency=2", status=1, env=env).stderr
    assert 10 < job.count() <= 25
    door.manage(admin, "keys", "set", "jobs", "--tokens-per-month", "none")
    job.run(*flags, env=env)
    assert [row["text"] for row in job.rows()] == [answer(each, 10) for each in prompts]


def test_batch_lines_may_name_an_alias(door, admin, tmp_path):
    job = Folder(tmp_path, door.grpc)
    body = {"model": "tuned", "prompt": "a", "max_tokens": 3}
    job.jsonl([{"custom_id": "1", "method": "POST", "url": "/v1/completions", "body": body}])
    env = os.environ | {"TRITON_VLLM_API_KEY": admin}
    job.run("--input-prompts=in.jsonl", "--results-file=out.jsonl", env=env)
    assert job.rows()[0]["response"]["body"]["choices"][0]["text"] == answer("a", 3, "gamma")


async def test_the_http_address_is_answered_with_the_port_to_use(server, door):
    line = [command("llm-client"), "-u", door.url, "--prompt", "a"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == 1 and f"use its gRPC port, {door.grpc}" in done.stderr
    with Gateway(server.grpc) as closed:
        for url, words in (
            (door.url, door.grpc),
            (closed.url, "start that gateway with --grpc-port"),
        ):
            async with Client(url.removeprefix("http://")) as client:
                with pytest.raises(InvalidArgumentError, match=words):
                    await client.generate("a")
    async with Client(f"http://127.0.0.1:{server.ports[1]}") as client:
        with pytest.raises(InvalidArgumentError, match="without a scheme"):
            await client.generate("a")


async def test_a_split_alias_keeps_a_job_on_one_model_and_a_fallback_needs_no_wait(
    server, door, admin
):
    door.manage(admin, "aliases", "set", "mixed", "vllm_model=3", "delta=2", "--fallback", "spare")
    async with Client(door.grpc, model="mixed", api_key=admin) as client:
        texts = {
            each.text for each in await asyncio.gather(*(client.generate("a") for _ in range(99)))
        }
        assert texts == {answer("a"), answer("a", lora="delta")}
        rows = await client.map([f"p{n}" for n in range(40)], max_tokens=3, progress=False)
        assert [row["text"] for row in rows] == [answer(f"p{n}", 3) for n in range(40)]
        (refusal := server.version_folder() / "hang_build").touch()
        try:
            async with PlainClient(server.grpc) as killer:
                assert (await killer.ask(text_input="!die")).error
            async with PlainClient(door.grpc, "mixed", key=admin) as plain:
                assert (await plain.ask(text_input="a")).model == "spare"
            assert (await client.generate("a")).text == answer("a")
            for stream in (False, True):
                body = {"model": "mixed", "prompt": "a", "stream": stream}
                reply = door.http.post("/v1/completions", json=body, headers=bearer(admin))
                assert '"model":"spare"' in reply.text
        finally:
            refusal.unlink()
            server.wait_until_serving()
    assert used(door, admin)["spare"][0] == 4


async def test_tls_workers_and_a_stop_that_lets_streams_finish(server, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "s.pem"
    )
    flags = ("--grpc-port", 0, "--https-cert", tmp_path / "s.pem", "--workers", 2)
    with Gateway(
        server.grpc, *flags, "--database", tmp_path / "db", "--shutdown-timeout", 300
    ) as secure:
        tls = TLS(tmp_path / "ca.pem")
        async with Client(secure.url.removeprefix("https://"), tls=tls) as client:
            with pytest.raises(InvalidArgumentError, match=secure.grpc):
                await client.generate("a")
        line = [command("llm-gateway"), "--port=0", f"--grpc-port={secure.grpc.rpartition(':')[2]}"]
        assert "cannot listen" in subprocess.run(line, capture_output=True, text=True).stderr
        async with Client(secure.grpc, tls=tls) as client, client.stream("a !delay=0.1") as stream:
            first = await anext(stream)
            secure.process.terminate()
            rest = [chunk.text async for chunk in stream]
            assert first.text + "".join(rest) == answer("a !delay=0.1")
            await eventually(lambda: secure.process.poll() is not None, "the gateway to stop")

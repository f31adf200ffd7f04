"""A call's life, on the scripted engine: leaving, deadlines, slow readers, bad input."""

import asyncio
import contextlib
import gc
import socket
import subprocess
import sys

import msgspec
import pytest
from opentelemetry.sdk.trace import TracerProvider

from tests.sdk.helpers import Cable, joined, read_all, until_idle
from tests.support.endpoints import free_port
from tests.support.scripted_engine import answer
from tests.support.waiting import eventually
from triton_vllm_client import (
    Client,
    DeadlineExceededError,
    InvalidArgumentError,
    RequestCancelledError,
    Retry,
    UnavailableError,
)
from triton_vllm_client._replicas import group
from triton_vllm_client._transport import carrier

ENDLESS = {"prompt": "on and on !delay=0.02", "max_tokens": 90_000}


@pytest.fixture
async def client(scripted_server):
    async with Client(scripted_server.grpc) as opened:
        yield opened


@pytest.fixture
def batches(monkeypatch):
    sent = []

    def record(batch):
        sent.append(batch)
        return msgspec.msgpack.encode(batch)

    monkeypatch.setattr(carrier, "_encode", record)
    return sent


async def by_break(client, kept):
    kept.append(stream := client.stream(**ENDLESS))
    async for _ in stream:
        break


async def by_leaving_the_block(client, kept):
    async with client.stream(**ENDLESS) as stream:
        kept.append(stream)
        await anext(stream)


async def by_dropping_it(client, kept):
    await anext(client.stream(**ENDLESS))
    gc.collect()


async def by_cancelling_the_task(client, kept):
    kept.append(task := asyncio.create_task(client.generate(**ENDLESS)))
    while not (await client.status()).open_requests:
        await asyncio.sleep(0.01)
    task.cancel()


@pytest.mark.parametrize(
    "leave", [by_break, by_leaving_the_block, by_dropping_it, by_cancelling_the_task]
)
async def test_leaving_aborts_that_request_alone(client, scripted_server, leave):
    kept = []
    await leave(client, kept)
    assert (await client.generate("another")).text == answer("another")
    await until_idle(scripted_server)


async def test_closing_the_client_ends_its_requests(scripted_server):
    async with Client(scripted_server.grpc) as client:
        await anext(stream := client.stream(**ENDLESS))
    for late in (read_all(stream), client.generate("late")):
        with pytest.raises(RequestCancelledError, match="closed"):
            await late
    assert asyncio.all_tasks() == {asyncio.current_task()}
    await until_idle(scripted_server)


async def test_a_cancelled_read_loses_nothing(client):
    prompt, chunks, timeouts = "slowly !delay=0.05", [], 0
    async with client.stream(prompt, max_tokens=5) as stream:
        while not (chunks and chunks[-1].finish_reason):
            try:
                chunks.append(await asyncio.wait_for(anext(stream), 0.001))
            except TimeoutError:
                timeouts += 1
    assert timeouts
    assert joined(chunks) == answer(prompt, 5)


async def test_a_deadline_ends_the_request_and_keeps_the_text(client, scripted_server):
    await client.status()
    stream = client.stream(**ENDLESS, timeout=1)
    with pytest.raises(DeadlineExceededError):
        await read_all(stream)
    assert stream.completion().text == answer(ENDLESS["prompt"], stream.usage.completion_tokens)
    with pytest.raises(DeadlineExceededError):
        await client.generate("no time at all", timeout=0)
    await until_idle(scripted_server)


async def test_an_unread_stream_holds_up_no_other(client, scripted_server):
    async with client.stream("unread", max_tokens=3000) as unread:
        assert (await client.generate("prompt")).text == answer("prompt")
        await until_idle(scripted_server)
        assert joined(await read_all(unread)) == answer("unread", 3000)


async def test_an_answer_longer_than_the_server_would_hold_renews_its_carrier(client, hand_overs):
    prompt = "wide !pad=100000 !delay=0.01"  # 20 MB in all
    assert joined(await read_all(client.stream(prompt, max_tokens=200))) == answer(prompt, 200)
    assert not hand_overs


async def test_messages_beyond_grpcs_usual_limit(client):
    prompt = "wide !pad=100000"
    assert (await client.generate(prompt, max_tokens=60)).text == answer(prompt, 60)


async def test_one_turns_requests_leave_in_bounded_batches(client, batches):
    await client.status()
    prompts = [f"prompt {number}" for number in range(600)]
    answers = await asyncio.gather(*(client.generate(each, max_tokens=1) for each in prompts))
    assert [each.text for each in answers] == [answer(each, 1) for each in prompts]
    assert [len(batch.submit) for batch in batches] == [256, 256, 88]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"prompt": "half \ud83d"}, "prompt cannot be sent"),
        ({"prompt": b"bytes"}, "prompt must be"),
        ({"prompt": None}, "prompt must be"),
        ({"prompt": []}, "empty"),
        ({"prompt": ["two", "prompts"]}, r"prompt\[0\] must be a token id"),
        ({"prompt": [1, 2**70]}, r"prompt\[1\] must be a token id"),
        ({"prompt": [{"role": "user", "content": {1, 2}}]}, "messages holds"),
        ({"prompt": [{"role": "user", "content": 2**70}]}, "the prompt cannot be sent"),
        ({"images": b"one picture"}, "images must be a list"),
        ({"stop": "\ud83d"}, "stop cannot be sent"),
        ({"max_tokens": 5.5}, "max_tokens must be an integer"),
        ({"max_tokens": 10**5000}, "sampling cannot be sent|max_tokens must be"),
        ({"temprature": 0}, "did you mean 'temperature'"),
        ({"sampling": {"model": "other"}}, "no field 'model'"),
        ({"request_id": "\ud83d"}, "request_id must be"),
        ({"model": "\ud83d"}, "model must be"),
        ({"timeout": "soon"}, "timeout must be"),
        ({"trace": {"traceparent": 1}}, "traceparent must be"),
    ],
)
async def test_bad_arguments_fail_that_call_alone(client, arguments, words):
    good, bad = await asyncio.gather(
        client.generate("good"),
        client.generate(**{"prompt": "bad", **arguments}),
        return_exceptions=True,
    )
    assert good.text == answer("good")
    with pytest.raises(InvalidArgumentError, match=words):
        raise bad


async def test_the_current_span_is_passed_on_unless_one_is_given(client, batches):
    given = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
    with TracerProvider().get_tracer("test").start_as_current_span("caller") as span:
        await client.generate("traced")
        await client.generate("traced", trace=given | {"cookie": "private"})
    await client.generate("untraced")
    current, explicit, none = (batch.submit[0].trace for batch in batches)
    ids = span.get_span_context()
    assert current["traceparent"].startswith(f"00-{ids.trace_id:032x}-{ids.span_id:016x}-")
    assert (explicit, none) == (given, None)


async def test_a_server_that_was_never_reached_is_not_waited_for():
    address = f"127.0.0.1:{free_port()}"
    async with Client(address, retry=Retry(max_wait=10_000)) as client:
        for call in (client.generate("anyone?", timeout=60), client.status(), client.models()):
            with pytest.raises(UnavailableError, match=f"cannot reach {address}.*refused"):
                await call
        assert not await client.is_healthy()
        assert await client.replicas() == {address: None}


async def test_the_http_port_is_told_apart(scripted_server):
    async with Client(f"127.0.0.1:{scripted_server.http_port}", retry=Retry(0)) as client:
        with pytest.raises(UnavailableError, match="gRPC port"):
            await client.generate("prompt")


async def test_a_port_that_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr("triton_vllm_client._transport.channel.CONNECT_TIMEOUT", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        async with Client(f"127.0.0.1:{mute.getsockname()[1]}", retry=Retry(0)) as client:
            with pytest.raises(UnavailableError, match="does not answer"):
                await client.generate("prompt")


async def test_localhost_is_one_server_and_needs_no_proxy(scripted_server, monkeypatch):
    for name in ("grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_grpc_proxy", "")
    async with Client(f"localhost:{scripted_server.grpc_port}") as client:
        assert (await client.generate("prompt")).text == answer("prompt")
        assert len(await client.replicas()) == 1


async def test_an_idle_client_disconnects_and_comes_back(scripted_server, monkeypatch):
    monkeypatch.setattr(group, "IDLE_AFTER", 0.1)
    async with Cable(scripted_server) as cable, Client(cable.address) as client:
        await client.generate("before")
        await eventually(lambda: not cable.open_connections, "the client to disconnect")
        assert (await client.generate("after")).text == answer("after")


def test_an_unclosed_client_can_be_used_on_the_next_loop(scripted_server):
    program = (
        "import asyncio, triton_vllm_client as sdk\n"
        f"client = sdk.Client({scripted_server.grpc!r})\n"
        "for _ in 'ab': print(asyncio.run(client.generate('!say=hello')).text)"
    )
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ended.stdout, ended.returncode) == ("hello\nhello\n", 0)
    assert "triton_vllm_client" not in ended.stderr


async def test_listing_models_keeps_one_connection_until_it_breaks(scripted_server):
    async with Cable(scripted_server) as cable:
        async with Client(cable.address) as client:
            for _ in range(3):
                assert await client.models() == ["vllm_model"]
            assert cable.connections == 1
            cable.cut()
            with contextlib.suppress(UnavailableError):  # if gRPC has yet to notice
                await client.models()
            assert await client.models() == ["vllm_model"]
        await eventually(lambda: not cable.open_connections, "the client to disconnect")

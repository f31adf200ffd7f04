"""What a crowd of connections or bodies may hold."""

import asyncio
import copy
import gc
import gzip
import json
import tempfile
import tracemalloc
from contextlib import suppress

import pytest
import uvicorn

from tests.unit.gateway.fakes import FakeClient, InProcess, model, until
from triton_vllm_client import InvalidArgumentError
from triton_vllm_gateway.http import body, connection


async def test_large_bodies_wait_for_room_and_small_ones_pass_them():
    gateway = InProcess("--max-body-bytes", 2_000_000, "--max-buffered-bytes", 8_000_000)
    gateway.sdk.script = [(go_on := asyncio.Event()).wait, "answer"]
    packed = gzip.compress(json.dumps({"prompt": "a" * 1_500_000}).encode())
    sending = {"content": packed, "headers": {"content-encoding": "gzip"}}
    large = [asyncio.create_task(gateway.post("/v1/completions", **sending)) for _ in range(30)]
    await until(lambda: gateway.sdk.open_calls >= 3)
    small = asyncio.create_task(gateway.ask("/v1/completions", prompt="a"))
    await until(lambda: any(len(call["prompt"]) < 100 for call in gateway.sdk.calls))
    await asyncio.sleep(0.2)
    assert gateway.sdk.open_calls == 3 + 1
    large.pop().cancel()
    go_on.set()
    assert {reply.status_code for reply in await asyncio.gather(small, *large)} == {200}


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/responses", "/generate"])
@pytest.mark.parametrize("step", ["answer", InvalidArgumentError("too long")], ids=str)
async def test_a_body_is_freed_as_its_request_ends(path, step):
    gateway = InProcess("--no-stored-responses")
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(20):
            gateway.sdk.script = [copy.copy(step)]
            text = {"input" if "responses" in path else "prompt": "a" * 1_000_000}
            packed = gzip.compress(json.dumps(text).encode())
            reply = await gateway.post(path, content=packed, headers={"content-encoding": "gzip"})
            assert reply.status_code == (200 if step == "answer" else 400)
            gateway.sdk.calls.clear()
        assert tracemalloc.get_traced_memory()[0] < 8_000_000
    finally:
        tracemalloc.stop()
        gc.enable()


async def test_a_recording_needs_no_temporary_folder(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/nowhere")
    gateway = InProcess(sdk=FakeClient(model("whisper", task="transcribe")))
    reply = await gateway.post("/v1/audio/transcriptions", files={"file": b"a" * 3_000_000})
    assert (reply.status_code, len(gateway.sdk.calls[0]["request"].audio)) == (200, 3_000_000)


@pytest.fixture
async def connect(monkeypatch):
    monkeypatch.setattr(connection, "HEAD_SECONDS", 0.3, raising=False)
    monkeypatch.setattr(body, "PAUSE_SECONDS", 0.6)
    gateway = InProcess()
    gateway.sdk.script = [lambda: asyncio.sleep(0.6), "slow"]
    options = {"http": connection.Connection, "lifespan": "off", "ws": "none", "log_config": None}
    config = uvicorn.Config(gateway.gateway.asgi, "127.0.0.1", 0, interface="asgi3", **options)
    serving = asyncio.create_task((server := uvicorn.Server(config)).serve())
    await until(lambda: server.started)
    yield lambda: asyncio.open_connection(*server.servers[0].sockets[0].getsockname())
    server.should_exit = server.force_exit = True
    await serving


async def until_closed(reader):
    received = b""
    async with asyncio.timeout(5):
        with suppress(ConnectionError):
            while piece := await reader.read(1 << 16):
                received += piece
    return received


POST = b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"


@pytest.mark.parametrize(
    ("start", "status"),
    [
        (b"", b""),
        (b"GET / HTTP/1.1\r\nA: ", b""),
        (b"GET / HTTP/1.1\r\nA: " + b"a" * 100_000, b"400"),
        (b"GET /health/live HTTP/1.1\r\n\r\nGET / HTTP/1.1\r\nA: ", b"200"),
        (POST % 1000, b"408"),
        (POST % (1 << 30), b"413"),
    ],
    ids=["silent", "slow head", "large head", "second head", "slow body", "refused body"],
)
async def test_a_connection_that_dawdles_is_closed(connect, start, status):
    reader, writer = await connect()
    writer.write(start)
    closed = asyncio.create_task(until_closed(reader))
    while not (await asyncio.wait([closed], timeout=0.1))[0]:
        writer.write(b"a" if start else b"")
    assert closed.result()[9:12] == status
    writer.close()


async def test_a_slow_answer_and_a_large_body_behind_its_head_are_no_dawdling(connect):
    reader, writer = await connect()
    content = json.dumps({"prompt": "a" * 200_000}).encode()
    for _ in range(2):
        writer.write(POST % len(content) + content)
        assert (await reader.readuntil(b'"slow"}')).startswith(b"HTTP/1.1 200")
    writer.close()

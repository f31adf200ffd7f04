"""The way from a stub to its engine's process, and what shows of a process from outside."""

import asyncio
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.scripted_engine import ScriptedEngine, answer
from tests.support.waiting import wait_until
from triton_vllm_protocol.errors import InvalidArgumentError, Reason, UnavailableError
from triton_vllm_protocol.events import Delta
from triton_vllm_protocol.requests import Generate
from triton_vllm_protocol.wire.jobs import Job
from triton_vllm_server.config.placement import Placement
from triton_vllm_server.config.server_folder import ServerFolder
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.cpu.cores import CoreShare
from triton_vllm_server.engine.interface import EngineSpec
from triton_vllm_server.engine.process import proxy
from triton_vllm_server.engine.process.channel import MessagePipe
from triton_vllm_server.engine.process.host import EngineHost
from triton_vllm_server.engine.process.tree import ProcessTree
from triton_vllm_server.engine.stats import Stats

ENDLESS = Generate(["!delay=0.001"], sampling={"max_tokens": 99_999}, stream=True)


@pytest.fixture
async def linked(monkeypatch, tmp_path):
    """A proxy, and in this same process the host of a scripted engine."""
    near, far = socket.socketpair()
    monkeypatch.setattr(proxy, "link_to_parent", lambda _: SimpleNamespace(connect=lambda: near))
    monkeypatch.setattr(proxy, "ProcessTree", lambda _: None)
    host, stats = EngineHost(lambda spec, stats: ScriptedEngine(spec, stats)), Stats()
    serving = asyncio.create_task(host.serve(far))
    settings = Settings(folder=tmp_path, engine_args={"model": "scripted"})
    engine = proxy.EngineProxy(
        EngineSpec("model", settings, Placement()), stats, ServerFolder(0, tmp_path)
    )
    assert (await engine.describe()).task == (await engine.load(None)).task == "generate"
    yield SimpleNamespace(engine=engine, host=host, stats=stats)
    await engine.shut_down()
    await serving


async def test_jobs_of_one_id_get_their_own_events_and_are_counted_by_their_end(linked):
    seen = {prompt: [] for prompt in "ab"}
    runs = [
        linked.engine.run(Job(7, events.append), Generate([prompt], stream=True), None)
        for prompt, events in seen.items()
    ]
    await asyncio.gather(*runs)
    for prompt, events in seen.items():
        assert "".join(each.text for each in events if isinstance(each, Delta)) == answer(prompt)
        assert {each.id for each in events} == {7}
    assert (linked.stats.generated_tokens, linked.stats.finishes["stop"]) == (40, 2)


async def test_an_error_keeps_its_type_and_reason(linked):
    with pytest.raises(InvalidArgumentError) as raised:
        await linked.engine.run(Job(1, print), Generate(["x " * 100_001]), None)
    assert raised.value.reason == Reason.CONTEXT_LENGTH


@pytest.mark.parametrize("turns", [1, 2, 3, 50])
async def test_a_cancelled_run_returns_once_the_engine_has_let_go(linked, turns):
    running = asyncio.create_task(linked.engine.run(Job(1, [].append), ENDLESS, None))
    for _ in range(turns):
        await asyncio.sleep(0)
    running.cancel()
    await asyncio.wait([running])
    assert running.cancelled() and not linked.host.engine._working


async def test_a_death_fails_the_open_calls_and_later_ones(linked):
    for request in (Generate(["!die"]), ENDLESS):
        with pytest.raises(UnavailableError) as raised:
            await linked.engine.run(Job(1, print), request, None)
        assert raised.value.reason == Reason.ENGINE_STOPPED and linked.engine.cause_of_death()


@given(st.lists(st.binary(max_size=40), max_size=6), st.integers(1, 70))
def test_messages_survive_any_cutting_of_the_stream(messages, size):
    written, received = bytearray(), []
    channel = MessagePipe(received.append, None)
    channel.connection_made(SimpleNamespace(write=written.extend, is_closing=lambda: False))
    for message in messages:
        channel.send(message)
    for start in range(0, len(written), size):
        channel.data_received(written[start : start + size])
    assert received == messages


def test_running_a_compiler_is_effort_and_spinning_is_not(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    program = """if True:
        import os, select
        print(flush=True)
        while not select.select([0], [], [], 0)[0]: pass
        while True: os.system("i=0; while [ $i -lt 20000 ]; do i=$((i+1)); done")
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-S", "-c", program], **pipes) as process:
        try:
            process.stdout.readline()
            tree = ProcessTree(process.pid)
            spinning = tree.effort()
            time.sleep(0.3)
            assert tree.effort() == spinning
            (blobs := tmp_path / "models--m" / "blobs").mkdir(parents=True)
            (blobs / "1.incomplete").write_bytes(b"x" * (2 << 20))
            downloading = tree.effort()
            assert downloading != spinning
            process.stdin.close()
            wait_until(lambda: tree.effort() != downloading)
        finally:
            process.kill()


def test_busy_engines_divide_the_cores_and_a_lone_one_has_all(tmp_path, monkeypatch):
    first, second, third = (CoreShare(8, tmp_path) for _ in range(3))
    with first.step() as alone, second.step() as of_two, third.step() as of_three:
        assert (alone, of_two, of_three) == (8, 4, 2)
    with first.step() as between_the_others_steps:
        assert between_the_others_steps < 8
    later = time.time() + 1
    monkeypatch.setattr(time, "time", lambda: later)
    with first.step() as alone_again:
        assert alone_again == 8

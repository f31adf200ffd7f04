"""However the launcher ends, open requests get their chance and nothing is left behind."""

import asyncio
import contextlib
import os
import signal
import subprocess

import pytest

from tests.launcher.launch import (
    Launched,
    repository,
    run,
    shared_memory_of,
    wait_until_gone,
    workspace_of,
)
from tests.support.endpoints import Endpoints
from tests.support.models import scripted
from tests.support.plain import PlainClient
from tests.support.processes import role, send_signal
from tests.support.scripted_engine import answer
from tests.support.waiting import eventually, wait_until

ENDLESS = {"text_input": "!delay=0.1", "stream": True, "sampling_parameters": {"max_tokens": 9999}}


@pytest.fixture
def models(tmp_path):
    return f"--model-repository={repository(tmp_path, vllm_model=scripted())}"


def traces(server):
    """Its processes, and the files that they hold."""
    processes = server.processes()
    [triton] = [each for each in processes if role(each) == "triton"]
    return processes, {workspace_of(triton), *shared_memory_of(processes)}


async def test_ctrl_c_finishes_open_requests_despite_an_idle_stream(models):
    with Launched(models, "--drain-timeout=1000", start_new_session=True) as server:
        url = server.ready()["grpc"]
        left = traces(server)
        async with PlainClient(url) as idle, PlainClient(url) as client:
            await idle.ask(text_input="Hi")
            call = await client.send(text_input="!delay=0.1", stream=True).started()
            os.killpg(server.process.pid, signal.SIGINT)  # as a terminal does
            assert (await call.result()).text == answer("!delay=0.1")
            assert call.error is None
            assert await asyncio.to_thread(server.process.wait, 120) == 0
        wait_until_gone(*left)


async def test_a_stop_drains_a_triton_that_the_launcher_has_not_yet_seen_ready(models):
    ports = Endpoints(["vllm_model"])
    flags = [f"--grpc-port={ports.grpc_port}", f"--http-port={ports.http_port}"]
    flags += ["--", "--http-address=127.0.0.1"]  # or that port would pass through the launcher
    with Launched(models, "--drain-timeout=1000", *flags) as server:
        wait_until(lambda: "triton" in map(role, server.processes()), "Triton to start")
        server.process.send_signal(signal.SIGSTOP)
        async with contextlib.AsyncExitStack() as held:
            held.callback(server.process.send_signal, signal.SIGCONT)
            wait_until(ports.is_serving, "Triton to serve")
            client = await held.enter_async_context(PlainClient(ports.grpc))
            call = await client.send(text_input="!delay=0.1", stream=True).started()
            server.process.terminate()
            server.process.send_signal(signal.SIGCONT)
            assert (await call.result()).error is None
        assert call.text == answer("!delay=0.1")
        assert server.process.wait(60) == 0
        assert server.stdout == ""


async def test_a_draining_server_takes_no_work_and_a_second_signal_stops_it(models):
    with Launched(models, "--drain-timeout=1000") as server:
        url = server.ready()["grpc"]
        left = traces(server)
        async with PlainClient(url) as client:
            call = await client.send(**ENDLESS).started()
            server.process.terminate()
            await eventually(lambda: "draining" in run("--check", f"--url={url}").stdout)
            assert (await client.ask(text_input="Hi")).error.startswith("UNAVAILABLE")
            assert not call.ended
            server.process.terminate()
            assert (await call.result()).error.startswith("UNAVAILABLE")
        assert server.process.wait(60) == 0
        wait_until_gone(*left)


async def test_the_end_of_standard_input_stops_it_and_draining_has_a_limit(models):
    flags = ["--stop-on-stdin-eof", "--drain-timeout=2"]
    with Launched(models, *flags, stdin=subprocess.PIPE) as server:
        async with PlainClient(server.ready()["grpc"]) as client:
            left = traces(server)
            call = await client.send(**ENDLESS).started()
            server.process.stdin.close()
            assert (await call.result()).error.startswith("UNAVAILABLE")
        assert server.process.wait(60) == 0
        assert "open requests that were cut off: 1" in server.stderr
        wait_until_gone(*left)


def test_nothing_outlives_a_killed_launcher(models):
    with Launched(models, "--gateway-port=0") as server:
        server.ready()
        left = traces(server)
        server.process.kill()
        try:
            wait_until_gone(*left)
        finally:
            send_signal(left[0], signal.SIGKILL)


def test_the_next_start_clears_what_a_power_cut_left_and_can_stop_while_loading(models, tmp_path):
    with Launched(models) as server:
        server.ready()
        processes, files = traces(server)
        send_signal(processes, signal.SIGSTOP)
        send_signal(processes, signal.SIGKILL)
        wait_until_gone(processes)
    (tmp_path / "vllm_model" / "1" / "model.py").write_text("import time; time.sleep(600)")
    with Launched(models) as server:
        wait_until(lambda: "stub" in map(role, server.processes()), "the load to begin")
        wait_until_gone([], files)
    assert server.process.returncode == 0

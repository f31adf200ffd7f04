"""A Triton that dies, freezes or swells is replaced; one that is busy or recovering is not."""

import asyncio
import dataclasses
import functools
import signal
import socket
import threading

import grpc
import pytest
from tritonclient.grpc import service_pb2_grpc

from tests.launcher.launch import generate, run, shared_memory_of, wait_until_gone
from tests.support.plain import CHANNEL_OPTIONS, PlainClient, build_request
from tests.support.processes import tree
from tests.support.scripted_engine import MODEL_PY, NATURAL_LENGTH, answer
from tests.support.server import Server, scripted
from tests.support.waiting import eventually, wait_until

# Like vLLM's engine, the helpers are children of the stub; one even leaves its process group.
WITH_HELPER = f"""{MODEL_PY}
    def initialize(self, args):
        import subprocess
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        subprocess.Popen(["sleep", "600"])
        self.scratch = __import__("multiprocessing").get_context("spawn").Lock()
        super().initialize(args)
"""

SLOW_INTAKE = f"""{MODEL_PY}
    def execute(self, requests):
        __import__("time").sleep(0.02)
        super().execute(requests)
"""


def with_code(model_py):
    return dataclasses.replace(scripted(), model_py=model_py)


def assert_replaced(server, fault, reason):
    """Cause `fault`; a new tree must serve, with nothing left of the old one."""
    old, earlier = tree(server.triton()), len(server.log)
    memory = shared_memory_of(old)
    assert memory
    fault()
    wait_until(lambda: "Triton is serving again" in server.log[earlier:], "the restart", 180)
    assert reason in server.log[earlier:]
    wait_until_gone(old, memory)
    assert generate(server.http, "Hello") == answer("Hello")
    server.assert_idle()


def test_a_dead_triton_and_a_dead_stub_are_replaced():
    model = with_code(WITH_HELPER)
    with Server({"vllm_model": model}, verbose=False, flags=["--probe-timeout=1000"]) as server:
        assert_replaced(server, server.kill_triton, "killed by signal 9; restarting it now")
        assert_replaced(server, server.kill_stub, "Python process")
        assert server.log.count("llm-server is ready") == 1


async def test_a_frozen_triton_and_a_frozen_stub_are_replaced_and_their_streams_end():
    endless = {"text_input": "!delay=0.1", "sampling_parameters": {"max_tokens": 10_000}}
    with Server({"vllm_model": scripted()}, verbose=False, flags=["--probe-timeout=3"]) as server:
        for send_signal in (server.kill_triton, server.kill_stub):
            async with PlainClient(server.grpc) as client:
                call = await client.send(stream=True, **endless).started()
                freeze = functools.partial(send_signal, how=signal.SIGSTOP)
                await asyncio.to_thread(assert_replaced, server, freeze, "did not answer a probe")
                assert (await call.result()).error.startswith("UNAVAILABLE")


@pytest.mark.extended
def test_a_crash_loop_backs_off_and_says_why():
    fixed = ["--", "--model-control-mode=none"]  # so that a restart needs every model
    with Server({"vllm_model": scripted()}, verbose=False, flags=fixed) as server:
        (server.version_folder() / "refuse_build").touch()
        server.kill_triton()
        wait_until(lambda: "restarting it in 2 s" in server.log, "the longer pause", 180)
        assert "restarting it in 1 s" in server.log
        assert "did not load: RuntimeError: the script refuses to build" in server.log
        assert run("--check", "--live", f"--url={server.grpc}").returncode == 1
        (server.version_folder() / "refuse_build").unlink()
        server.wait_until_serving()


@pytest.mark.extended
async def test_overload_and_recovery_are_not_mistaken_for_death():
    with Server(
        {"vllm_model": with_code(SLOW_INTAKE)}, verbose=False, flags=["--probe-timeout=4"]
    ) as server:
        triton = server.triton()
        async with PlainClient(server.grpc) as client:
            # Each probe now waits in Triton's queue for twice its timeout.
            calls = [client.send(text_input="Hi") for _ in range(450)]
            assert {(await call.result()).text for call in calls} == {"Hi" + answer("Hi")}

            (server.version_folder() / "refuse_build").touch()
            await client.ask(text_input="!die")

        def counts():
            names = ("vllm:generation_tokens_total", "triton_vllm:request_errors_total")
            return [server.metric(name) for name in names]

        # Metrics trail the replies, so wait for the known totals: "!die" adds two tokens.
        served = [len(calls) * NATURAL_LENGTH + 2, 1]
        await eventually(lambda: counts() == served, f"the metrics to reach {served}")
        check = ["--check", f"--url={server.grpc}"]
        assert run(*check).returncode == 1
        assert run(*check).stdout.startswith("vllm_model: recovering")
        assert run(*check, "--live").returncode == 0

        def probes():
            return server.metric("nv_inference_request_success_total")

        earlier = probes()
        wait_until(lambda: probes() >= earlier + 5, "more probes than fit in the timeout")
        assert counts() == served
        assert server.triton() == triton
        assert "restarting it" not in server.log


@pytest.mark.extended
def test_a_client_that_never_reads_cannot_grow_triton_without_bound():
    parameters = {"max_tokens": 10}
    request = build_request(
        "vllm_model", "1", text_input="!pad=100000", sampling_parameters=parameters
    )
    done = threading.Event()

    def requests():
        while not done.wait(0.01):
            yield request

    with (
        Server(
            {"vllm_model": scripted()}, verbose=False, flags=["--max-triton-growth=0.1"]
        ) as server,
        grpc.insecure_channel(server.grpc, CHANNEL_OPTIONS) as channel,
    ):
        streams = []

        def flood():
            streams.append(
                service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(requests())
            )

        try:
            assert_replaced(server, flood, "grew by more than 0.1 GiB")
        finally:
            done.set()


def test_check_gives_up_on_a_silent_port():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"127.0.0.1:{silent.getsockname()[1]}"
        result = run("--check", f"--url={url}", "--check-timeout=0.2")
    assert (result.returncode, result.stderr) == (
        1,
        f"llm-server: no answer from {url} in 0.2 s.\n",
    )

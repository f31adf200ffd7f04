"""Outages, overload and stops, on the scripted engine inside real Triton."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from tests.gateway.process import Gateway, split_frames
from tests.support.scripted_engine import answer
from tests.support.server import Server, scripted
from tests.support.waiting import wait_until
from tests.unit.gateway.fakes import LEAST

SLOW = "!delay=0.05"
ENDLESS = {"prompt": SLOW, "max_tokens": 50_000, "streaming": True}
DIALECTS = ("/generate", "/v1/completions", "/v1/messages")


def health(gateway):
    return gateway.http.get("/health").status_code


def assert_every_dialect_says(gateway, status, fastchat_code):
    for path in DIALECTS:
        reply = gateway.post(path, **LEAST.get(path, {"prompt": "a"}), stream=True)
        assert (reply.status_code, reply.headers["retry-after"]) == (status, "1")
    assert gateway.frames(prompt="a")[0]["error_code"] == fastchat_code


@pytest.mark.extended
def test_it_starts_before_triton_and_rides_out_a_restart():
    server = Server({"vllm_model": scripted()})
    with Gateway(server.grpc, "--max-wait", 0.1) as gateway:

        def assert_down():
            assert (health(gateway), gateway.http.get("/health/live").status_code) == (503, 200)
            assert gateway.http.get("/v1/models").status_code == 503
            assert gateway.post("/generate", model="new", prompt="a").status_code == 503
            assert_every_dialect_says(gateway, 503, 50001)

        def assert_up():
            wait_until(lambda: health(gateway) == 200, "the gateway to see Triton")
            assert gateway.json("/generate", prompt="a")["text"] == answer("a", 16)

        assert_down()
        with server:
            assert_up()
            server.stop()
            assert_down()
            assert gateway.json("/worker_get_status")["model_names"] == ["vllm_model"]
            server.start()
            assert_up()


def test_overload_is_a_429_and_a_dead_engine_breaks_or_continues_streams():
    with Server({"vllm_model": scripted(max_num_queued_reqs=1)}) as server:
        with Gateway(server.grpc, "--max-wait", 0.1) as gateway:
            with gateway.stream("/generate", **ENDLESS):
                assert_every_dialect_says(gateway, 429, 42903)
            server.assert_idle()

            # The script kills each engine after two tokens, so this takes three engines.
            reply = gateway.post("/generate", prompt="!die", max_tokens=6, streaming=True)
            assert reply.text == answer("!die", 6)
            assert server.status().engine_restarts == 2

        with Gateway(server.grpc, "--resume-wait", 0) as gateway:
            *frames, last = gateway.frames(prompt="!die", echo=False)
            assert (frames[0]["text"], last["error_code"]) == (answer("!die", 1), 50001)
            assert {frame["finish_reason"] for frame in frames} == {None}
            server.wait_until_serving()

            (server.version_folder() / "refuse_build").touch()
            with pytest.raises(httpx.RemoteProtocolError, match="incomplete"):
                gateway.post("/generate", prompt="!die", streaming=True)
            assert gateway.http.get("/health").json() == {"status": "recovering"}
            assert health(gateway) == 503
            (server.version_folder() / "refuse_build").unlink()
            wait_until(lambda: health(gateway) == 200, "the new engine")


def test_open_streams_outlive_their_replica():
    prompts = [f"{SLOW} {number}" for number in range(16)]
    with (
        Server({"vllm_model": scripted()}) as doomed,
        Server({"vllm_model": scripted()}) as survivor,
        Gateway(f"{doomed.grpc},{survivor.grpc}") as gateway,
        ExitStack() as streams,
    ):

        def replicas():
            return gateway.http.get("/stats").json()["models"]["vllm_model"]["replicas"]

        wait_until(lambda: list(replicas().values()) == ["serving"] * 2)
        *plain, framed = [
            streams.enter_context(
                gateway.stream(path, prompt=prompt, max_new_tokens=150, stream=True)
            )
            for path, prompt in [
                *(("/generate", p) for p in prompts),
                ("/worker_generate_stream", SLOW),
            ]
        ]
        assert doomed.status().open_requests
        doomed.kill()

        assert [b"".join(pieces).decode() for pieces in plain] == [answer(p, 150) for p in prompts]
        last = split_frames(b"".join(framed))[-1]
        assert (last["text"], last["usage"]["completion_tokens"]) == (SLOW + answer(SLOW, 150), 150)
        assert (health(gateway), replicas()[doomed.grpc]) == (200, "unreachable")


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_lets_open_streams_finish(scripted_server, stop):
    with Gateway(scripted_server.grpc) as gateway:
        with gateway.stream("/generate", prompt=SLOW, max_tokens=20, streaming=True) as pieces:
            gateway.process.send_signal(stop)
            assert b"".join(pieces).decode() == answer(SLOW, 20)
        assert gateway.process.wait(60) == 0


def test_what_outlasts_the_grace_period_is_told_so(scripted_server):
    with (
        Gateway(scripted_server.grpc, "--shutdown-timeout", 0) as gateway,
        ThreadPoolExecutor() as pool,
    ):
        whole = pool.submit(gateway.post, "/generate", **ENDLESS | {"streaming": False})
        with gateway.stream(
            "/worker_generate_stream", prompt=SLOW, max_new_tokens=50_000
        ) as pieces:
            wait_until(lambda: scripted_server.status().open_requests == 2)
            gateway.process.terminate()
            last = split_frames(b"".join(pieces))[-1]
        assert last == {"text": "the gateway is stopping", "error_code": 50001}
        assert whole.result().status_code == 503
        assert gateway.process.wait(60) == 0
    scripted_server.assert_idle()


@pytest.mark.extended  # it waits out the real interval
def test_a_stream_without_a_token_gets_its_head_and_filler(scripted_server):
    with Gateway(scripted_server.grpc) as gateway:
        with gateway.stream("/worker_generate_stream", prompt="!delay=200") as pieces:
            assert next(pieces) == b" "
        scripted_server.assert_idle()

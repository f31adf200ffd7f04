"""`SyncClient` on real Triton: in threads, in a running loop, and under Ctrl-C."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.scripted_engine import answer
from tests.support.waiting import wait_until
from triton_vllm_client import NotFoundError, RequestCancelledError, SyncClient

ENDLESS = "!delay=3600"
INTERRUPTED = """
import sys
from triton_vllm_client import SyncClient

client = SyncClient(sys.argv[1])
for call in (client.generate, lambda p: list(client.stream(p)), lambda p: client.map([p, p])):
    try:
        call(sys.argv[2])
    except KeyboardInterrupt:
        print("interrupted", flush=True)
    input()
print(client.generate("a").text)
"""


@pytest.fixture
def sync(scripted_server):
    with SyncClient(scripted_server.grpc) as client:
        yield client


def wait_for_requests(server):
    wait_until(lambda: server.status().open_requests, "an open request")


def test_threads_share_one_client(sync):
    prompts = [f"prompt {number}" for number in range(64)]
    with ThreadPoolExecutor(8) as threads:
        texts = [each.text for each in threads.map(sync.generate, prompts)]
    assert texts == list(map(answer, prompts))


async def test_it_works_inside_a_running_loop(sync):
    assert "".join(chunk.text for chunk in sync.stream("a", lora="gamma")) == answer(
        "a", 20, "gamma"
    )
    assert sync.map(["a"], max_tokens=3)[0]["text"] == answer("a", 3)
    with pytest.raises(NotFoundError, match="gamma"):
        sync.generate("a", lora="missing")


def test_another_models_tensors_are_read_without_await(sync):
    with sync.infer({"text_input": "a", "exclude_input_in_output": True}) as results:
        assert [each.as_numpy("text_output")[0].decode() for each in results] == [answer("a")]


def test_leaving_a_stream_aborts_it(sync, scripted_server):
    for _ in sync.stream("!delay=0.05", max_tokens=50_000):
        break
    with sync.stream(ENDLESS):
        wait_for_requests(scripted_server)
    scripted_server.assert_idle()


def test_closing_ends_another_threads_call(sync, scripted_server):
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(sync.generate, ENDLESS)
        wait_for_requests(scripted_server)
        sync.close()
        assert isinstance(waiting.exception(), RequestCancelledError)
    scripted_server.assert_idle()


def test_ctrl_c_aborts_each_kind_of_call_and_the_client_goes_on(scripted_server):
    line = [sys.executable, "-c", INTERRUPTED, scripted_server.grpc, ENDLESS]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(line, text=True, **pipes) as script:
        try:
            for _ in range(3):
                wait_for_requests(scripted_server)
                script.send_signal(signal.SIGINT)
                assert script.stdout.readline() == "interrupted\n"
                scripted_server.assert_idle()
                print(file=script.stdin, flush=True)
            assert script.communicate(timeout=120) == (answer("a") + "\n", "")
        finally:
            script.kill()

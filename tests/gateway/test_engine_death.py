"""HTTP routes on a private real engine: a bare model, faults, a full queue, and a kill."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.gateway.process import Gateway, split_events
from tests.gateway.samples import DIALOGUE
from tests.support.server import Server, tiny
from tests.support.waiting import wait_until
from tests.support.weights import tiny_weights

LONG = 60_000
# vLLM imports a plugin where the prompts are rendered, so one can plant faults there.
FAULTS = """
from vllm.renderers import BaseRenderer

render = BaseRenderer.render_cmpl

def render_or_fail(self, prompts, *rest, **options):
    if prompts[0].get("prompt") == "fault":
        raise KeyError("planted in the renderer")
    return render(self, prompts, *rest, **options)

BaseRenderer.render_cmpl = render_or_fail
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    weights = shutil.copytree(tiny_weights(), tmp_path_factory.mktemp("bare") / "bare")
    (weights / "chat_template.jinja").unlink(missing_ok=True)
    config = json.loads((weights / "tokenizer_config.json").read_text())
    config.pop("chat_template", None)
    config.pop("model_max_length")
    (weights / "tokenizer_config.json").write_text(json.dumps(config))
    config = json.loads((weights / "config.json").read_text())
    config["max_position_embeddings"] = 65_536  # so that no stream ends before the kill
    (weights / "config.json").write_text(json.dumps(config))
    # `vllm serve` would lock its routes with this key. It means nothing to the relay.
    env = {"VLLM_API_KEY": "for vllm serve"}
    (weights.parent / "faults.py").write_text(FAULTS)
    model = tiny(
        model=weights,
        max_num_queued_reqs=8,
        max_num_seqs=4,
        scheduling_policy="priority",
        scheduler_cls="vllm.v1.core.sched.scheduler.Scheduler",
        tool_parser_plugin=weights.parent / "faults.py",
    )
    with Server({"vllm_model": model}, env=env, may_crash=True) as running:
        yield running


@pytest.fixture(scope="module")
def gateway(server):
    with Gateway(server.grpc) as running:
        yield running


def test_a_fault_while_rendering_is_ours_and_is_logged(gateway, server):
    assert gateway.post("/generate", prompt="fault").status_code == 500
    wait_until(lambda: "planted in the renderer" in server.log, "the fault in the log")


def test_a_messages_priority_is_honoured(gateway, server):
    """Of two that wait for the one place that comes free, the later and more urgent gets it."""
    endless = {"max_tokens": LONG, "temperature": 0, "ignore_eos": True, "stream": True}
    message = endless | {"messages": DIALOGUE}

    def start(priority):
        with gateway.stream("/v1/messages", **message, priority=priority) as pieces:
            next(piece for piece in pieces if b"message_start" in piece)
            started.append(priority)

    started = []
    with ThreadPoolExecutor() as pool, ExitStack() as three:
        three.enter_context(gateway.stream("/v1/completions", **endless, prompt=["a"] * 3))
        with gateway.stream("/v1/completions", **endless, prompt="a"):
            wait_until(lambda: server.status().running == 4, "every place to be taken")
            waiting = []
            for priority in (2, 1):
                waiting.append(pool.submit(start, priority))
                wait_until(lambda: server.status().waiting == len(waiting), "it to wait")
        for each in waiting:
            each.result()
    assert started == [1, 2]
    server.assert_idle()


def test_a_model_without_a_template_gets_the_plain_form(gateway):
    tokens = gateway.json("/tokenize", messages=DIALOGUE)["tokens"]
    assert tokens[0] == 0
    assert gateway.json("/detokenize", tokens=tokens[1:])["prompt"] == (
        "System: Answer briefly.\nUser: Name a colour.\nAssistant: Blue.\n"
        "User: Name another.\nAssistant:"
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("many", [{"n": 9}, {"prompt": ["a"] * 9}], ids=["choices", "prompts"])
def test_more_than_the_queue_could_ever_hold_is_a_400(gateway, server, many, stream):
    reply = gateway.post(
        "/v1/completions", **{"prompt": "a", "max_tokens": 5000} | many, stream=stream
    )
    assert reply.status_code == 400 and "max_num_queued_reqs is 8" in reply.text
    server.assert_idle()


def test_a_kill_ends_only_the_streams_that_cannot_go_on(gateway, server, reference):
    """Under a scheduler that is not ours, a seed's state cannot be rebuilt."""
    endless = {"prompt": "a", "max_tokens": LONG, "ignore_eos": True, "stream": True}
    with (
        gateway.stream("/v1/completions", **endless, seed=1) as seeded,
        gateway.stream("/v1/completions", **endless, temperature=0) as greedy,
    ):
        server.kill_engine()
        wait_until(lambda: gateway.http.get("/health").status_code == 503, "the check to fail")
        *_, last_event = split_events(b"".join(seeded))
        assert "cannot go on" in last_event["error"]["message"]  # and no [DONE] after it
        wait_until(lambda: server.status().running == 1, "the other stream to go on")
        assert next(greedy)
    assert gateway.http.get("/health").status_code == 200
    reply = gateway.json("/v1/completions", prompt="a", max_tokens=8, temperature=0)
    assert reply["choices"][0]["text"] == reference.text("a", 8, model="tiny")


@pytest.mark.extended
@pytest.mark.usefixtures("gateway")  # which has met the planted fault
def test_a_stream_that_is_handed_over_counts_once(server, tmp_path):
    body = {"prompt": [5, 6, 7], "max_tokens": 4000, "ignore_eos": True, "temperature": 0}
    restarts = server.status().engine_restarts
    with Gateway(server.grpc, "--database", tmp_path / "gateway.db") as gateway:
        with gateway.stream("/v1/completions", **body, stream=True) as pieces:
            first = next(pieces)
            server.kill_engine()
            assert split_events(first + b"".join(pieces))[-1] == "[DONE]"
        [row] = gateway.http.get("/usage").json()["data"]
    assert server.status().engine_restarts == restarts + 1
    assert (row["requests"], row["prompt_tokens"], row["completion_tokens"]) == (1, 3, 4000)

"""Two real replicas of the one-layer model. Streams that change engines equal transformers'."""

import asyncio
import contextlib
import itertools
import json
import subprocess

import httpx
import pytest

from tests.sdk.helpers import joined, read_all, started_together, until_serving
from tests.support.endpoints import free_port
from tests.support.runtime import command
from tests.support.server import Server, tiny
from tests.support.waiting import eventually, wait_until
from triton_vllm_client import Client, UnavailableError
from triton_vllm_client._calls.call import Call
from triton_vllm_protocol.events import Delta

pytestmark = pytest.mark.extended

LENGTH = 300
GREEDY = {"temperature": 0, "max_tokens": LENGTH}


@pytest.fixture(scope="module")
def servers():
    one_thread = {"OMP_NUM_THREADS": "1"}
    with started_together(*(Server({"vllm_model": tiny()}, env=one_thread) for _ in "ab")) as both:
        yield both


@pytest.fixture
def pair(servers):
    """Both replicas, serving, whatever the last test did to them."""
    for server in servers:
        if server.process.poll() is not None:
            server.start()
        server.wait_until_serving()
    return servers


@pytest.fixture(scope="module")
def expected(reference):
    """Prompts and their answers, without near-ties that another order of sums could turn."""
    prompts = (f"{number * 7919} tales" for number in itertools.count(1))
    answers = ((prompt, reference.greedy(prompt, LENGTH, model="tiny")) for prompt in prompts)
    return dict(itertools.islice(((p, a) for p, a in answers if a.margin > 1e-3), 8))


def urls(servers):
    return ",".join(server.grpc for server in servers)


def assert_exact(stream, greedy):
    result = stream.completion()
    assert (result.text, result.finish_reason) == (greedy.text, "length")
    assert result.choices[0].token_ids == greedy.token_ids
    assert result.usage.prompt_tokens == len(greedy.prompt_token_ids)
    assert result.usage.completion_tokens == LENGTH


def break_off_when(monkeypatch, is_due):
    """Fail a stream's try right after each delta that `is_due`. A kill cannot be aimed so well."""
    receive = Call.receive

    def receive_and_break(call, event):
        receive(call, event)
        if call.delivered and isinstance(event, Delta) and is_due(event):
            _, link, number = call._attempt
            link.abort(number)
            call.finish(UnavailableError("broken off by the test"))

    monkeypatch.setattr(Call, "receive", receive_and_break)


async def test_hand_overs_in_the_middle_of_characters(pair, expected, hand_overs, monkeypatch):
    break_off_when(monkeypatch, lambda delta: not delta.text)
    async with Client(urls(pair)) as client:
        streams = [client.stream(prompt, logprobs=0, **GREEDY) for prompt in expected]
        await asyncio.gather(*map(read_all, streams))
    for stream, greedy in zip(streams, expected.values(), strict=True):
        assert_exact(stream, greedy)
        (choice,) = stream.completion().choices
        assert len(choice.logprobs) == LENGTH
        assert choice.cumulative_logprob == pytest.approx(sum(greedy.logprobs), abs=0.05)
    assert hand_overs


@pytest.mark.parametrize("include_stop", [False, True])
async def test_hand_overs_inside_a_stop_string(
    pair, expected, hand_overs, monkeypatch, include_stop
):
    prompt, greedy = next(iter(expected.items()))
    before, stop = greedy.text[:20], greedy.text[20:100]
    options = {"stop": stop, "include_stop_str_in_output": include_stop, **GREEDY}
    async with Client(urls(pair)) as client:
        undisturbed = await client.generate(prompt, **options)
        break_off_when(monkeypatch, lambda delta: True)  # even after the last, which needs none
        chunks = await read_all(stream := client.stream(prompt, **options))
    assert joined(chunks) == undisturbed.text == before + stop * include_stop
    assert stream.completion().finish_reason == "stop"
    assert stream.usage.completion_tokens == undisturbed.usage.completion_tokens
    halfway = stream.usage.completion_tokens // 2  # well inside the stop string
    assert any(len(choice.token_ids) > halfway for [choice] in hand_overs)


@contextlib.contextmanager
def gateway_for(servers):
    port = free_port()
    line = [command("llm-gateway"), "--url", urls(servers), "--port", str(port)]
    with subprocess.Popen(line) as process:

        def is_up():
            assert process.poll() is None
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(f"{url}/v1/models", trust_env=False, timeout=60).is_success

        try:
            url = f"http://127.0.0.1:{port}"
            wait_until(is_up, "the gateway")
            yield url
        finally:
            process.terminate()


async def test_killing_a_replica_leaves_every_stream_exact(pair, expected, hand_overs):
    """Sixteen streams of the SDK, and sixteen of the gateway's /generate."""
    victim, survivor = pair
    prompts = list(expected) * 2
    engines = [server.engine() for server in pair]
    begun = asyncio.Event()

    async def through_gateway(prompt):
        body = {"prompt": prompt, "streaming": True, **GREEDY}
        async with http.stream("POST", "/generate", json=body) as reply:
            return "".join([piece async for piece in reply.raise_for_status().aiter_text()])

    async def through_sdk(stream):
        async for _ in stream:
            if stream.usage.completion_tokens > 10 and not begun.is_set():
                engines[0].suspend()
                begun.set()

    with gateway_for(pair) as url:
        async with (
            httpx.AsyncClient(base_url=url, trust_env=False, timeout=300) as http,
            Client(urls(pair)) as client,
        ):
            # All start together, and the victim stops within tokens, however slow this test is.
            await until_serving(client, 2)
            for engine in engines:
                engine.suspend()
            streams = [client.stream(prompt, **GREEDY) for prompt in prompts]
            texts = asyncio.gather(*map(through_gateway, prompts))
            await eventually(lambda: sum(s.status().open_requests for s in pair) == 16)
            on_victim = victim.status().open_requests
            reading = asyncio.gather(*map(through_sdk, streams))
            await eventually(lambda: sum(s.status().open_requests for s in pair) == 32)
            engines[0].resume()
            await begun.wait()
            assert victim.status().open_requests > on_victim > 0
            victim.kill()
            engines[1].resume()
            await reading
            assert await texts == [expected[prompt].text for prompt in prompts]
    for stream, prompt in zip(streams, prompts, strict=True):
        assert_exact(stream, expected[prompt])
    assert hand_overs
    await asyncio.to_thread(survivor.assert_idle)


async def test_a_stream_goes_on_in_the_rebuilt_engine(pair, expected, hand_overs):
    (prompt, greedy), engine = next(iter(expected.items())), pair[1].engine()
    async with Client(pair[1].grpc) as client:
        await anext(stream := client.stream(prompt, **GREEDY))
        engine.kill()
        await read_all(stream)
    assert_exact(stream, greedy)
    assert hand_overs


def test_killing_a_replica_loses_no_row_of_a_job(pair, expected, reference, tmp_path):
    prompts = list(expected) * 500
    # A seed each, or identical rows would be asked only once.
    rows = ({"prompt": each, "sampling_parameters": {"seed": n}} for n, each in enumerate(prompts))
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    line = [command("llm-client"), "-u", urls(pair), "--results-file", "results.jsonl"]
    line += ["--input-prompts", "in.jsonl", "--temperature", "0", "--max-tokens", "32"]
    before = pair[0].status().generated_tokens
    with subprocess.Popen(line, cwd=tmp_path) as job:
        wait_until(lambda: pair[0].status().generated_tokens > before + 20_000, "rows", 300)
        assert pair[0].status().open_requests
        pair[0].kill()
    assert job.returncode == 0
    rows = map(json.loads, (tmp_path / "results.jsonl").read_text().split("\n")[:-1])
    texts = {prompt: reference.text(prompt, 32, model="tiny") for prompt in expected}
    assert [row["text"] for row in rows] == [texts[prompt] for prompt in prompts]


async def test_a_rolling_restart_under_load_gives_no_error(pair, expected):
    stop = asyncio.Event()

    async def keep_asking(prompt):
        while not stop.is_set():
            await read_all(stream := client.stream(prompt, **GREEDY))
            assert_exact(stream, expected[prompt])

    async with Client(urls(pair)) as client, asyncio.TaskGroup() as workers:
        for prompt in expected:
            workers.create_task(keep_asking(prompt))
        for server in pair:
            await eventually(lambda s=server: s.status().open_requests, "work to drain")
            await asyncio.to_thread(server.restart)
            await eventually(lambda s=server: s.status().generated_tokens, "it to be taken back")
        stop.set()

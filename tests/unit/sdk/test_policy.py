"""The failure policy, as the real client drives it over scripted servers. Times are simulated."""

import asyncio
import random

import pytest

from tests.unit.sdk.cluster import Node, answer, connect, later, now, read, relay, simulated
from triton_vllm_client import (
    DeadlineExceededError,
    InvalidArgumentError,
    Reason,
    RequestCancelledError,
    ResourceExhaustedError,
    UnavailableError,
)


def generate_all(client, prompts, tokens=5):
    calls = (client.generate(each, max_tokens=tokens, request_id=each) for each in prompts)
    return asyncio.gather(*calls, return_exceptions=True)


def assert_answered(results, prompts, tokens=5):
    assert [getattr(each, "text", each) for each in results] == [answer(p, tokens) for p in prompts]


def numbers(count):
    return [str(number) for number in range(count)]


@pytest.mark.parametrize(
    ("retry", "seconds"),
    [({"max_wait": 7}, 7), ({"max_wait": 0}, 0), ({"max_wait": 7, "batch_job": True}, 7)],
)
@simulated
async def test_an_outage_is_waited_out_for_max_wait(retry, seconds):
    async with connect(node := Node(recovery=100), **retry) as client:
        later(0.25, node.kill)
        with pytest.raises(UnavailableError):
            await client.generate("p", max_tokens=5)
        assert now() == pytest.approx(0.25 + seconds, abs=0.01)


@simulated
async def test_a_server_that_was_never_reached_gets_connect_wait():
    (node := Node(recovery=100)).kill()
    async with connect(node, connect_wait=3) as client:
        with pytest.raises(UnavailableError, match="cannot reach"):
            await client.generate("p", max_tokens=1)
        assert now() == pytest.approx(3)


@simulated
async def test_a_waiting_call_ends_at_its_deadline_or_with_its_client():
    async with connect(node := Node(recovery=100)) as client:
        later(0.25, node.kill)
        waiting = asyncio.create_task(client.generate("p", max_tokens=5))
        with pytest.raises(DeadlineExceededError, match="the last try met: cannot reach"):
            await client.generate("p", max_tokens=5, timeout=50)
    with pytest.raises(RequestCancelledError):
        await waiting


@simulated
async def test_a_deadline_after_the_last_token_fails_no_stream():
    async with connect(Node()) as client:
        await client.generate("connect", max_tokens=1)
        for microseconds in range(199_100, 205_000, 200):
            reasons = []
            try:
                async for chunk in client.stream("p", max_tokens=2, timeout=microseconds / 1e6):
                    reasons.append(chunk.finish_reason)
            except DeadlineExceededError:
                reasons.append("late")
            assert list(filter(None, reasons)) in (["length"], ["late"])


@simulated
async def test_overload_is_tried_elsewhere_at_once_and_otherwise_backed_off():
    full = Node(capacity=0)
    async with connect(full, Node()) as client:
        assert_answered(await generate_all(client, "ab"), "ab")
        assert now() < 0.52
    reports = []
    async with connect(full, max_wait=20, on_retry=reports.append) as client:
        with pytest.raises(ResourceExhaustedError):
            await client.generate("p", max_tokens=1)
    assert 11 < len(reports) < 25  # doubling from 50 ms to 2 s
    assert not any(report.outage for report in reports)


@pytest.mark.parametrize("batch_job", [False, True])
@simulated
async def test_only_a_batch_job_waits_without_limit_behind_its_own_calls(batch_job):
    async with connect(Node(capacity=2), max_wait=3, batch_job=batch_job) as client:
        results = await generate_all(client, numbers(40))
    assert any(isinstance(each, ResourceExhaustedError) for each in results) != batch_job


@pytest.mark.parametrize(("killer", "batch_job"), [("die", False), ("die", True), ("crash", True)])
@simulated
async def test_a_request_that_kills_engines_is_given_up_alone(killer, batch_job):
    reports = []
    async with connect(node := Node(), batch_job=batch_job, on_retry=reports.append) as client:
        given_up, *others = await generate_all(client, [killer, *numbers(40)])
    assert given_up.reason == Reason.KEEPS_CRASHING
    assert_answered(others, numbers(40))
    assert node.open_at_crashes[:3] == [41, 41, 16]
    assert len(node.open_at_crashes) == 4
    own = [report for report in reports if report.request_id == killer]
    assert {(each.crashes, each.alone) for each in own} >= {(1, False), (2, False), (3, True)}
    assert any(report.outage for report in own)
    if batch_job:
        assert node.open_at_crashes[3] == 1


@simulated
async def test_in_a_batch_job_many_killers_take_no_other_call_with_them():
    prompts = [f"die{number}" if number % 7 == 3 else str(number) for number in range(60)]
    todo, failed = iter(prompts), set()

    async def work():
        for prompt in todo:
            try:
                await client.generate(prompt, max_tokens=5)
            except UnavailableError:
                failed.add(prompt)

    async with connect(Node(), batch_job=True, max_wait=3) as client:
        await asyncio.gather(*(work() for _ in range(8)))
    assert failed == {prompt for prompt in prompts if "die" in prompt}


@simulated
async def test_quarantine_honours_max_wait():
    async with connect(node := Node(), max_wait=10) as client:
        later(1, node.stop_engine)
        later(4, node.stop_engine)
        *admitted, held_back = await generate_all(client, numbers(17), tokens=150)
    assert_answered(admitted, numbers(16), 150)
    assert held_back.retryable and "quarantine" in held_back.message


@simulated
async def test_one_dead_engine_met_again_and_cut_connections_are_no_further_crashes():
    class SlowToNotice(Node):
        async def serve(self, request, emit):
            if now() < 5:
                raise UnavailableError("any words", Reason.ENGINE_STOPPED)
            await super().serve(request, emit)

    reports = []
    async with connect(node := SlowToNotice(), batch_job=True, on_retry=reports.append) as client:
        for seconds in range(8, 20, 2):
            later(seconds, node.cut)
        assert_answered(await generate_all(client, "p", 50), "p", 50)
    assert len(reports) > 10
    assert {report.crashes for report in reports} == {1}


@pytest.mark.parametrize("seed", range(30))
@simulated
async def test_any_schedule_of_faults_gives_exact_answers_and_leaves_nothing_held(seed):
    dice = random.Random(seed)
    nodes = [
        Node(capacity=dice.choice([4, 100]), recovery=dice.uniform(0.1, 5))
        for _ in range(dice.randint(1, 3))
    ]
    faults = [dice.choice([Node.cut, Node.kill, Node.stop_engine]) for _ in range(10)]
    for fault in faults:
        later(dice.uniform(0.1, 8), fault, dice.choice(nodes))

    async def call(prompt, start, kind, choices, timeout):
        await asyncio.sleep(start)
        options = {"max_tokens": 6, "n": choices, "timeout": timeout}
        try:
            if kind == "relay":
                assert await relay(client) == answer("p", 5)
                return
            stream = kind == "stream" and client.stream(prompt, **options)
            result = await (read(stream) if stream else client.generate(prompt, **options))
        except DeadlineExceededError:
            assert now() == pytest.approx(began + start + timeout)
        except UnavailableError as error:
            assert error.reason == Reason.KEEPS_CRASHING
            assert sum(len(node.open_at_crashes) for node in nodes) >= 4
        else:
            assert [(c.text, c.cumulative_logprob) for c in result.choices] == [
                (answer(prompt, 6, index), -6) for index in range(choices)
            ]
            assert result.usage.completion_tokens == 6 * choices

    async with connect(*nodes, batch_job=dice.random() < 0.5) as client:
        await client.status()
        began = now()
        options = (["stream", "generate", "relay"], [1, 3], [None, None, 1.5])
        calls = [call(p, dice.uniform(0, 6), *map(dice.choice, options)) for p in numbers(20)]
        await asyncio.gather(*calls)
        pool = client._pool
        assert not (pool.waiting or pool.policy.isolated or any(pool.policy.running.values()))
        assert not any(node.open for node in nodes)
    assert asyncio.all_tasks() == {asyncio.current_task()}


@pytest.mark.parametrize(
    "options", [{"caller": ""}, {"caller": "x" * 257}, {"background": "no"}, {"priority": 0.5}]
)
@simulated
async def test_a_bad_turn_is_refused_by_name(options):
    async with connect(Node()) as client:
        with pytest.raises(InvalidArgumentError, match=f"{min(options)} must be"):
            await client.embed("p", **options)


@pytest.mark.parametrize("makes_progress", [True, False])
@simulated
async def test_a_stream_waits_for_a_rebuild_for_as_long_as_that_makes_progress(makes_progress):
    (node := Node(recovery=900)).makes_progress = makes_progress
    async with connect(node, max_wait=1, resume_wait=120) as client:
        later(0.25, node.stop_engine)
        [result] = await generate_all(client, ["p"])
    assert (
        (result.text == answer("p", 5)) if makes_progress else isinstance(result, UnavailableError)
    )
    assert now() == pytest.approx(900 if makes_progress else 120, abs=5)

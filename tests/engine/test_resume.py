"""Answers cut at several points and resumed, on the shared stack and without a kill."""

import asyncio
import json

import pytest

from tests.engine.streams import SAMPLING, assert_same_answer, exchange, http_cases
from tests.gateway.process import split_events
from tests.gateway.samples import COUNTING
from triton_vllm_protocol.events import Delta, HttpBody
from triton_vllm_protocol.requests import Generate, Http, Resume

LENGTH = 24
CASES = http_cases(LENGTH)
ONE_FOR_EACH_ROUTE = ["prompts", "chat tool", "response", "message"]
THE_OTHERS = [name for name in CASES if name not in ONE_FOR_EACH_ROUTE]


def http(name, resume=b"", **changes):
    path, body = CASES[name]
    return Http(path, json.dumps(body | changes).encode(), "vllm_model", resume=resume)


def generate(sampling, resume=None):
    sampling = {"temperature": 0, "max_tokens": LENGTH} | sampling
    return Generate(text=COUNTING, sampling=sampling, stream=True, resume=resume)


async def answer(stack, request):
    events, failure = await exchange(stack, request)
    assert failure is None
    return events


async def failure_of(stack, request):
    events, failure = await exchange(stack, request)
    assert events == []
    return failure.error


def record(bodies):
    return b"".join(body.checkpoint for body in bodies)


def events_in(bodies):
    return split_events(b"".join(body.data for body in bodies))


@pytest.mark.parametrize(
    "names", [ONE_FOR_EACH_ROUTE, pytest.param(THE_OTHERS, marks=pytest.mark.extended)]
)
async def test_every_kind_of_http_stream_goes_on_from_any_point(stack, names):
    async def check(name):
        head, *whole = await answer(stack, http(name))
        assert head.status == 200, whole

        async def move(*cuts):
            bodies = whole
            for cut in cuts:
                bodies = bodies[:cut] + await answer(stack, http(name, record(bodies[:cut])))
                assert all(isinstance(body, HttpBody) for body in bodies)
            assert_same_answer(events_in(bodies), events_in(whole))

        third = max(len(whole) // 3, 1)
        await asyncio.gather(move(1), move(third, 2 * third), move(-1), move(len(whole)))
        assert ("tool" in name) == (b'"name":"weather"' in b"".join(each.data for each in whole))

    await asyncio.gather(*map(check, names))


def delivered(deltas, n):
    mine = [[delta for delta in deltas if delta.index == index] for index in range(n)]
    return [
        Resume(
            [token for delta in each for token in delta.token_ids],
            sum(len(delta.text) for delta in each),
            any(delta.finish_reason for delta in each),
        )
        for each in mine
    ]


def told(deltas, index):
    mine = [delta for delta in deltas if delta.index == index]
    tokens = [token for delta in mine for token in delta.token_ids]
    endings = [delta.finish_reason for delta in mine if delta.finish_reason]
    return "".join(delta.text for delta in mine), tokens, endings


async def test_every_kind_of_sampling_goes_on_from_any_point(stack):
    async def check(sampling):
        n = sampling.get("n", 1)
        started, *whole = await answer(stack, generate(sampling))

        async def move(cut):
            again, *rest = await answer(stack, generate(sampling, delivered(whole[:cut], n)))
            assert again.prompt_tokens == started.prompt_tokens
            for index in range(n):
                assert told(whole[:cut] + rest, index) == told(whole, index)
                new = [each for each in rest if each.index == index and each.logprobs]
                if new:
                    pairs = [zip(each.token_ids, each.logprobs, strict=True) for each in new]
                    total = sum(at[token].logprob for each in pairs for token, at in each)
                    assert new[-1].cumulative_logprob == pytest.approx(total)

        await asyncio.gather(*map(move, (1, 6, len(whole) // 2, -1)))

    await asyncio.gather(*map(check, SAMPLING.values()))


async def test_a_released_clients_single_resume_still_works(stack):
    _, *whole = await answer(stack, generate({}))
    _, *rest = await answer(stack, generate({}, delivered(whole[:1], 1)[0]))
    assert all(isinstance(delta, Delta) for delta in rest)
    assert told(whole[:1] + rest, 0) == told(whole, 0)


@pytest.mark.parametrize(
    ("sampling", "resume", "expected"),
    [
        ({}, [Resume([49_152], 0)], "INVALID_ARGUMENT: resume.token_ids must be from 0 to 49151"),
        ({}, [Resume([-1], 0)], "INVALID_ARGUMENT: resume.token_ids must be from 0"),
        ({}, [Resume([9] * LENGTH, 0)], "INVALID_ARGUMENT: resume.token_ids has 24 tokens"),
        ({"max_tokens": None}, [Resume([9] * 2040, 0)], "INVALID_ARGUMENT: resume.token_ids has"),
        ({}, [Resume([100], 50)], "INVALID_ARGUMENT: resume.text_length"),
        ({"n": 2, "temperature": 1}, [Resume([100], 0)], "INVALID_ARGUMENT: resume"),
        (SAMPLING["schema"], [Resume([100, 100], 0)], "FAILED_PRECONDITION"),
        (SAMPLING["seed"], [Resume([100, 2, 100], 0)], "FAILED_PRECONDITION"),  # past its end
    ],
)
async def test_a_false_resume_is_refused(stack, sampling, resume, expected):
    assert (await failure_of(stack, generate(sampling, resume))).startswith(expected)


async def test_checkpoints_of_another_stream_are_refused(stack):
    _, *whole = await answer(stack, http("prompts", max_tokens=4))
    mine = record(whole[:-3])
    for request, expected in [
        (http("prompts", mine[:-1]), "FAILED_PRECONDITION"),
        (http("prompts", mine, echo=True), "FAILED_PRECONDITION"),
        (http("prompts", mine, max_tokens=4000), "FAILED_PRECONDITION"),
        (http("prompts", mine, prompt=COUNTING), "INVALID_ARGUMENT: resume"),
        (http("prompts", mine, n=1), "INVALID_ARGUMENT: resume"),
        (http("prompts", mine, max_tokens=1), "INVALID_ARGUMENT: resume"),
        (http("prompts", mine, stream=False), "INVALID_ARGUMENT: resume"),
    ]:
        assert (await failure_of(stack, request)).startswith(expected)
    await asyncio.to_thread(stack.assert_idle, "vllm_model")

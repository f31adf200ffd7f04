"""Answers cut at several points and resumed, on the shared stack and without a kill."""

import asyncio
import copy

import pytest
from msgspec.structs import replace

from tests.engine.streams import SAMPLING, assert_same_answer, exchange, http_cases
from tests.gateway.process import split_events
from tests.gateway.samples import COUNTING
from tests.support.carrier import codec, streamed_reply
from triton_vllm_protocol.answers import Answer
from triton_vllm_protocol.events import Delta
from triton_vllm_protocol.requests import Generate, Resume

LENGTH = 24
CASES = http_cases(LENGTH)


def generate(sampling, resume=None):
    sampling = {"temperature": 0, "max_tokens": LENGTH} | sampling
    return Generate([COUNTING], sampling=sampling, stream=True, resume=resume)


async def answer(stack, request):
    events, failure = await exchange(stack, request)
    assert failure is None
    return events


async def failure_of(stack, request):
    events, failure = await exchange(stack, request)
    assert not any(isinstance(event, Delta) for event in events)
    return failure.error


def delivered(events, n):
    answer = Answer()
    for event in events:
        answer.add(copy.copy(event))
    return [answer.choices[index].resume_point() for index in range(n)]


async def test_every_kind_of_http_stream_goes_on_from_any_point(stack):
    async def check(name):
        def written(events):
            return streamed_reply(codec(*CASES[name]), copy.deepcopy(events))

        whole = await answer(stack, (request := codec(*CASES[name]).request))

        async def move(*cuts):
            events = whole
            for cut in cuts:
                resumed = replace(request, resume=delivered(events[:cut], request.sequences))
                events = events[:cut] + await answer(stack, resumed)
            assert_same_answer(*(split_events(written(each)) for each in (events, whole)))

        third = max(len(whole) // 3, 1)
        await asyncio.gather(move(1), move(third, 2 * third), move(-1))
        assert ("tool" in name) == (b'"name":"weather"' in written(whole))

    await asyncio.gather(*map(check, CASES))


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
                    own = [each for each in whole[:cut] if each.index == index] + new
                    pairs = [zip(each.token_ids, each.logprobs, strict=True) for each in own]
                    total = sum(at[token].logprob for each in pairs for token, at in each)
                    assert new[-1].cumulative_logprob == pytest.approx(total)

        await asyncio.gather(*map(move, (1, 6, len(whole) // 2, -1)))

    await asyncio.gather(*map(check, SAMPLING.values()))


@pytest.mark.parametrize(
    ("sampling", "resume", "expected"),
    [
        ({}, [Resume([49_152])], "INVALID_ARGUMENT: resume.token_ids must be from 0 to 49151"),
        ({}, [Resume([-1])], "INVALID_ARGUMENT: resume.token_ids must be from 0"),
        ({}, [Resume([9] * LENGTH)], "INVALID_ARGUMENT: resume.token_ids has 24 tokens"),
        ({"max_tokens": None}, [Resume([9] * 2040)], "INVALID_ARGUMENT: resume.token_ids has"),
        ({"n": 2, "temperature": 1}, [Resume([100])], "INVALID_ARGUMENT: resume"),
        (SAMPLING["schema"], [Resume([100, 100])], "FAILED_PRECONDITION"),
        (SAMPLING["seed"], [Resume([100, 2, 100])], "FAILED_PRECONDITION"),  # past its end
    ],
)
async def test_a_false_resume_is_refused(stack, sampling, resume, expected):
    assert (await failure_of(stack, generate(sampling, resume))).startswith(expected)

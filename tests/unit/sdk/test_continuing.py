"""Which broken streams go on, and what their next server is sent."""

import asyncio

import pytest

from tests.unit.sdk.cluster import Node, answer, connect, later, open_relay, read, relay, simulated
from triton_vllm_client import UnavailableError

STATEFUL = [
    {"n": 2},
    {"seed": 0},
    {"presence_penalty": 0.5},
    {"frequency_penalty": -0.5},
    {"structured_outputs": {"regex": ".*"}},
    {"bad_words": ["no way"]},
    {"thinking_token_budget": 3},
]


async def cut_stream(node, fields=None, **retry):
    async with connect(node, **retry) as client:
        later(0.25, node.cut)
        return await read(client.stream("p", max_tokens=5, sampling=fields))


@pytest.mark.parametrize("fields", STATEFUL)
@simulated
async def test_state_is_continued_too(fields):
    assert (await cut_stream(node := Node(), fields)).text == answer("p", 5)
    assert len(node.requests[1].resume) == fields.get("n", 1)


@pytest.mark.parametrize(
    "options",
    [
        {"continue_streams": False},
        {"max_wait": 0},
        {"resume_wait": 0},
        {"fields": {"use_beam_search": True}},
    ],
)
@simulated
async def test_a_stream_that_may_not_go_on_fails_as_retryable(options):
    with pytest.raises(UnavailableError, match="lost the connection"):
        await cut_stream(Node(), **options)


@pytest.mark.parametrize(("cut_at", "finished"), [(0.35, [[True, False]]), (0.4035, [])])
@simulated
async def test_finished_choices_are_not_made_again(cut_at, finished):
    async with connect(node := Node()) as client:
        later(cut_at, node.cut)
        result = await read(client.stream("p", max_tokens=2, n=2))
    assert [choice.text for choice in result.choices] == [answer("p", 2, i) for i in (0, 1)]
    assert [[point.finished for point in each.resume] for each in node.requests[1:]] == finished
    assert len(node.links) <= len(finished), "the cut came too late"


@simulated
async def test_what_the_caller_has_not_seen_starts_over():
    async with connect(node := Node()) as client:
        later(0.25, node.cut)
        async with client.stream("p", max_tokens=5, seed=1) as unread:
            await asyncio.sleep(0.3)
            assert (await read(unread)).text == answer("p", 5)
    assert [request.resume for request in node.requests] == [None, None]


@simulated
async def test_in_a_batch_job_a_stream_that_cannot_go_on_starts_over():
    reports = []
    async with connect(node := Node(), batch_job=True, on_retry=reports.append) as client:
        later(0.25, node.cut)
        node.refuses_resumes = True
        stream = client.stream("p", max_tokens=5, seed=1)
        assert "".join([chunk.text async for chunk in stream]) == answer("p", 2) + answer("p", 5)
    assert (stream.completion().text, stream.usage.completion_tokens) == (answer("p", 5), 5)
    assert sum(report.restarted for report in reports) == 1


@pytest.mark.parametrize(
    ("cuts", "sent"),
    [([0.05], [0]), ([0.25], [2]), ([0.15, 0.45], [1, 3])],
    ids=["at once", "midway", "twice"],
)
@simulated
async def test_a_relay_goes_on_from_its_tokens(cuts, sent):
    async with connect(node := Node()) as client:
        for seconds in cuts:
            later(seconds, node.cut)
        assert await relay(client) == answer("p", 5)
    assert [len(r.resume[0].token_ids) if r.resume else 0 for r in node.requests[1:]] == sent


@simulated
async def test_unread_tokens_count():
    async with connect(node := Node()) as client, open_relay(client) as reply:
        later(0.25, node.cut)
        await asyncio.sleep(2)
        assert b"".join([piece async for piece in reply]).decode() == answer("p", 5)
    assert node.requests[1].resume[0].token_ids == [0, 1, 2]


@pytest.mark.parametrize("batch_job", [False, True])
@simulated
async def test_a_relay_that_cannot_go_on_fails_as_retryable_and_never_repeats(batch_job):
    async with connect(node := Node(), batch_job=batch_job) as client:
        node.refuses_resumes = True
        later(0.25, node.cut)
        with pytest.raises(UnavailableError, match=r"lost the connection .*other weights"):
            await relay(client)

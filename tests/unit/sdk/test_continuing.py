"""Which broken streams go on, on which release's servers, and what those are sent."""

import asyncio

import pytest

from tests.unit.sdk.cluster import Node, answer, connect, later, read, relay, simulated
from triton_vllm_client import FailedPreconditionError, UnavailableError
from triton_vllm_protocol.requests import Resume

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
async def test_state_is_continued_by_version_2_alone(fields):
    assert (await cut_stream(node := Node(), fields)).text == answer("p", 5)
    assert len(node.requests[1].resume) == fields.get("n", 1)
    with pytest.raises(UnavailableError, match=r"lost the connection .*newer") as raised:
        await cut_stream(old := Node(protocol=1), fields)
    assert raised.value.retryable
    assert len(old.requests) == 1


@simulated
async def test_version_1_gets_a_single_resume():
    fields = {"repetition_penalty": 1.2, "presence_penalty": 0}
    assert (await cut_stream(node := Node(protocol=1), fields)).text == answer("p", 5)
    assert node.requests[1].resume == Resume([0, 1], len(answer("p", 2)))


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
    async with connect(node := Node(protocol=1)) as client:
        later(0.25, node.cut)
        async with client.stream("p", max_tokens=5, seed=1) as unread:
            await asyncio.sleep(0.3)
            assert (await read(unread)).text == answer("p", 5)
    assert [request.resume for request in node.requests] == [None, None]


@simulated
async def test_in_a_batch_job_a_stream_that_cannot_go_on_starts_over():
    reports = []
    async with connect(node := Node(protocol=1), batch_job=True, on_retry=reports.append) as client:
        later(0.25, node.cut)
        stream = client.stream("p", max_tokens=5, seed=1)
        assert "".join([chunk.text async for chunk in stream]) == answer("p", 2) + answer("p", 5)
    assert (stream.completion().text, stream.usage.completion_tokens) == (answer("p", 5), 5)
    assert sum(report.restarted for report in reports) == 1


@simulated
async def test_what_needs_version_2_waits_for_such_a_replica_or_is_refused_by_name():
    old, new = Node(protocol=1), Node()
    async with connect(old, new) as client:
        await client.status()
        new.kill()
        assert (await client.embed("p", truncate_prompt_tokens=7)).prompt_tokens == 7
    async with connect(old) as client:
        with pytest.raises(FailedPreconditionError, match="truncate_prompt_tokens needs a newer"):
            await client.embed("p", truncate_prompt_tokens=7)
    assert not old.requests


@pytest.mark.parametrize(
    ("cuts", "sent"),
    [([0.05], [b""]), ([0.25], [b"AB"]), ([0.55], [b"ABCDE"]), ([0.15, 0.45], [b"A", b"ABC"])],
    ids=["after the head", "midway", "after the last bytes", "twice"],
)
@simulated
async def test_a_relay_goes_on_from_its_checkpoints(cuts, sent):
    async with connect(node := Node()) as client:
        for seconds in cuts:
            later(seconds, node.cut)
        assert await relay(client) == b"abcde"
    assert [request.resume for request in node.requests[1:]] == sent


@simulated
async def test_unread_checkpoints_count():
    async with connect(node := Node()) as client, client.relay("/", b"") as reply:
        later(0.35, node.cut)
        first = await anext(reply)
        await asyncio.sleep(2)
        assert first + await anext(reply) == b"abcde"
    assert node.requests[1].resume == b"ABC"


@pytest.mark.parametrize(
    ("cut_at", "change", "words"),
    [
        (0.25, {"refuses_resumes": True}, "lost the connection .*other weights"),
        (0.25, {"protocol": 1}, "lost the connection .*newer"),
        (0.25, {"checkpoints": False}, "lost the connection$"),
        (0.05, {"http_status": 400}, "HTTP 400"),
    ],
)
@simulated
async def test_a_relay_that_cannot_go_on_fails_as_retryable(cut_at, change, words):
    async with connect(node := Node()) as client:
        later(0.04, vars(node).update, change)
        later(cut_at, node.cut)
        with pytest.raises(UnavailableError, match=words):
            await relay(client)

"""A full queue, and the log that tells why a request was slow."""

import json
import logging

import pytest

from tests.support.carrier import codec
from tests.unit.backend.harness import ENDLESS, until
from triton_vllm_protocol.events import Done, Failed
from triton_vllm_protocol.requests import Generate

SLOW = Generate(["!delay=0.01"], stream=True)


def refused(reply):
    failures = [event for event in reply.events if isinstance(event, Failed)]
    assert all(each.error.startswith("RESOURCE_EXHAUSTED") for each in failures)
    return sorted(each.id for each in failures)


async def test_the_caller_with_the_most_in_a_full_queue_loses_its_newest(load):
    backend = await load(max_num_queued_reqs=6)
    flood = backend.carry(*[SLOW] * 8, session="first")
    few = backend.carry(*[SLOW] * 4, session="second")
    assert (refused(await flood), refused(await few)) == ([3, 4, 5, 6, 7], [3])


async def test_a_named_caller_is_one_across_sessions(load):
    backend = await load(max_num_queued_reqs=2)
    replies = [backend.carry(SLOW, SLOW, session=each, caller="key") for each in "ab"]
    assert [refused(await each) for each in replies] == [[], [0, 1]]


@pytest.mark.parametrize(
    ("body", "count"),
    [
        (b'{"prompt": "a"}', 1),
        (b'{"prompt": [1, 2, 3], "n": "2"}', 2),
        (b'{"prompt": [ "a", "b", "c"], "n": 2}', 6),
        (b'{"prompt": [[1], [2]], "n": null}', 2),
    ],
)
def test_a_list_of_prompts_counts_as_many(body, count):
    assert codec("/v1/completions", json.loads(body)).request.sequences == count


def test_each_task_counts_its_own_kind_of_input():
    body = {"input": [[1], [2]], "documents": [{"text": "a"}, "b", "c"], "query": "q", "prompt": ""}
    counts = {"/v1/embeddings": 2, "/classify": 2, "/rerank": 3, "/v1/completions": 1}
    assert {path: codec(path, body).request.sequences for path in counts} == counts


@pytest.mark.parametrize("log_format", ["text", "json"])
async def test_each_request_has_one_line_in_the_log(load, caplog, log_format):
    backend = await load(enable_log_requests=True, log_format=log_format)
    caplog.set_level(logging.INFO)
    who = {"label": "the\nid", "caller": "key-1", "background": True}
    reply = await backend.carry(SLOW, Generate(["a"], sampling={"n": 0}), **who)
    assert reply.events[-1] == Done(0)
    await until(lambda: len(caplog.messages) == 2)
    refusal, answer = caplog.messages
    assert "\n" not in answer and "INVALID_ARGUMENT" in refusal
    if log_format == "text":
        assert "id='the\\nid' caller='key-1' class='background' model='model'" in answer
        assert "prompt_tokens=1 output_tokens=20" in answer
    else:
        line = json.loads(answer)
        assert (line["id"], line["caller"], line["output_tokens"]) == ("the\nid", "key-1", 20)
        assert 0 <= line["queue_seconds"] < line["first_token_seconds"] < line["total_seconds"]


async def test_the_queue_is_bounded_in_bytes_too(load):
    backend = await load(max_queued_bytes=10_000)
    large = ENDLESS | {
        "text_input": "!delay=0.01 " + "a" * 4000,
        "abort_token": "sixteen characters",
    }
    replies = [await backend.send(**large).started() for _ in range(3)]
    assert [reply.error and reply.error[:18] for reply in replies] == [
        None,
        None,
        "RESOURCE_EXHAUSTED",
    ]
    assert "max_queued_bytes is 10000" in replies[2].error
    await backend.send(control={"op": "abort", "tokens": ["sixteen characters"]})

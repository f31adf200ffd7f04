"""The journal's codec, splicing and order, without vLLM."""

import asyncio
import json
import math
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triton_vllm_protocol.errors import FailedPreconditionError, InvalidArgumentError
from triton_vllm_protocol.events import Logprob
from triton_vllm_protocol.requests import Resume
from triton_vllm_server.engine.http.journal import ChoiceOutput, Journal, Output

TEXTS = st.lists(st.text(max_size=4) | st.just('"id":"x","created":1'), min_size=1, max_size=8)


def handler(texts, now):
    """Like vLLM's: new ids on each run, of which one first shows halfway and under two names."""
    answer, item = uuid.uuid4().hex, uuid.uuid4().hex
    for place, text in enumerate(texts):
        event = {"id": answer, "created": now, "system_fingerprint": "v" * (now % 7 + 1)}
        if place >= len(texts) // 2:
            event |= {"item_id": item, "item": {"id": item}}
        yield json.dumps(event | {"text": text}, separators=(",", ":")).encode() + b"\n"


def serve(texts, now, record=b""):
    journal = Journal(record)
    pieces = [journal.splice(event) for event in handler(texts, now)]
    journal.check_ended()
    return [piece for piece in pieces if piece != (b"", b"")]


def record_of(pieces):
    return b"".join(checkpoint for _, checkpoint in pieces)


def journal_of(*outputs):
    journal, record = Journal(), b""
    for output in outputs:
        journal.note(output)
        record += journal.splice(b"event")[1]
    return Journal(record)


@given(TEXTS, st.lists(st.integers(1, 8), max_size=4))
def test_a_stream_that_moves_again_and_again_is_one_stream(texts, cuts):
    pieces = serve(texts, 99)
    for now, cut in enumerate(cuts, start=100):
        pieces = pieces[:cut] + serve(texts, now, record_of(pieces[:cut]))
    events = [json.loads(data) for data, _ in pieces]
    assert [event["text"] for event in events] == texts
    assert len({event["id"] for event in events}) == 1
    assert {(event["created"], event["system_fingerprint"]) for event in events} == {(99, "vv")}
    items = {name for e in events if "item" in e for name in (e["item_id"], e["item"]["id"])}
    assert len(items - {events[0]["id"]}) == 1


@pytest.mark.parametrize("texts", [["a", "x", "c", "d"], ["a", "bb", "c", "d"], ["a"]])
def test_a_handler_that_says_something_else_is_refused(texts):
    record = record_of(serve(["a", "b", "c", "d"], 1)[:3])
    with pytest.raises(FailedPreconditionError, match="cannot be continued"):
        serve(texts, 2, record)


@given(st.data())
def test_a_damaged_record_is_refused_or_read_but_never_a_crash(data):
    journal = Journal()
    journal.note(Output(0, [ChoiceOutput(0, "a", [5], None, None, [{5: Logprob(-1, 1, "a")}])]))
    record = bytearray(journal.splice(next(handler(["a"], 1)))[1])
    with pytest.raises(FailedPreconditionError, match="damaged"):
        Journal(bytes(record[: data.draw(st.integers(1, len(record) - 1))]))
    record[data.draw(st.integers(0, len(record) - 1))] = data.draw(st.integers(0, 255))
    try:
        (choice,) = Journal(bytes(record)).delivered(0, 1)
    except (FailedPreconditionError, InvalidArgumentError):
        return
    assert all(type(token) is int for token in choice.token_ids)


def test_another_version_of_the_format_is_refused():
    record = bytearray(record_of(serve(["a"], 1)))
    assert record[5] == 1
    record[5] = 2
    with pytest.raises(FailedPreconditionError, match="another release"):
        Journal(bytes(record))


def test_outputs_add_up_to_what_each_choice_has_delivered():
    journal = journal_of(
        Output(1, [ChoiceOutput(0, "é", [1, 2]), ChoiceOutput(2, "", [3])]),
        Output(0, [ChoiceOutput(0, "other", [9])]),
        Output(1, [ChoiceOutput(0, "🙂", [4], "stop")]),
    )
    assert journal.delivered(1, 3) == [Resume([1, 2, 4], 2, True), Resume([], 0), Resume([3], 0)]
    with pytest.raises(InvalidArgumentError, match="choice 2"):
        journal.delivered(1, 2)
    with pytest.raises(InvalidArgumentError, match="prompts"):
        journal.check_prompts(1)


@pytest.mark.parametrize("seed", range(5))
async def test_outputs_come_back_whole_and_in_their_order_across_prompts(seed):
    scores = [{7: Logprob(-math.inf, 3, None)}]
    outputs = [
        Output((step * step + seed * step) % 3, [ChoiceOutput(0, "", [step], None, None, scores)])
        for step in range(12)
    ]
    journal, played = journal_of(*outputs), []

    async def play(prompt):
        async for output in journal.replay(prompt):
            for _ in range(prompt * seed):
                await asyncio.sleep(0)
            played.append(output)
        assert len(played) == len(outputs)  # nothing new may come before the last is played

    await asyncio.gather(*map(play, range(4)))
    assert played == outputs

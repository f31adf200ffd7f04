"""Callers' turns in real vLLM. Order is read from the events of one session, never from a clock."""

import asyncio
import json
import re

import msgspec
import pytest

from tests.support.carrier import codec, events_of
from tests.support.plain import PlainClient
from tests.support.server import Server, tiny
from tests.support.waiting import eventually
from triton_vllm_protocol.carrier import VERSION, Batch, Frame, Submission
from triton_vllm_protocol.events import Delta, Done, Failed
from triton_vllm_protocol.requests import Generate

P = "one, two, three,"


@pytest.fixture(scope="module")
def server():
    two = {"max_num_seqs": 2, "speculation": False}  # so that an answer takes a step a token
    models = {
        "vllm_model": tiny(**two, enable_log_requests=True, log_format="json"),
        "as_set": tiny(**two, scheduling_policy="fcfs"),
    }
    with Server(models, verbose=False) as running:
        yield running
        running.assert_idle()


def text(tokens, prompt=P, **sampling):
    sampling = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0} | sampling
    return Generate([prompt], sampling=sampling, stream=True)


class Conversation:
    """One carrier session, whose events are in the engine's own order."""

    def __init__(self, client):
        self.client, self.calls, self.count = client, [], 0

    def send(self, *requests, **who):
        ids = range(self.count, self.count + len(requests))
        self.count += len(requests)
        encoded = (msgspec.Raw(msgspec.msgpack.encode(each)) for each in requests)
        submissions = [Submission(*each, **who) for each in zip(ids, encoded, strict=True)]
        batch = Batch(f"session {id(self)}", submissions, version=VERSION)
        self.calls.append(self.client.send(carrier=msgspec.msgpack.encode(batch)))
        return list(ids)

    async def events(self):
        await asyncio.gather(*(call.result() for call in self.calls))
        payloads = (each for call in self.calls for (each,) in call.column("frame"))
        frames = [msgspec.msgpack.decode(each, type=Frame) for each in payloads]
        return [event for frame in frames for event in events_of(frame)]


def endings(events):
    assert not any(isinstance(each, Failed) for each in events)
    return [each.id for each in events if isinstance(each, Done)]


def text_of(events, id):
    return "".join(each.text for each in events if isinstance(each, Delta) and each.id == id)


@pytest.fixture
async def talk(server):
    async with PlainClient(server.grpc) as client:
        yield Conversation(client)


async def test_a_flood_is_overtaken_whatever_its_priority(talk):
    talk.send(*[text(40, priority=-9)] * 40, caller="flood")
    [few] = talk.send(text(5, priority=9), caller="few")
    assert endings(await talk.events()).index(few) < 20


async def test_a_list_of_prompts_is_overtaken_too(talk):
    body = {"prompt": [P] * 40, "max_tokens": 40, "ignore_eos": True, "stream": True}
    talk.send(codec("/v1/completions", body).request, caller="flood")
    await talk.calls[0].started()
    [few] = talk.send(text(5), caller="few")
    events = await talk.events()
    earlier = [e for e in events[: events.index(Done(few))] if isinstance(e, Delta)]
    assert sum(e.finish_reason == "length" for e in earlier) < 30


async def test_priority_orders_a_callers_own_requests(talk):
    *usual, urgent = talk.send(*[text(30)] * 30, text(30, priority=-1))
    assert endings(await talk.events()).index(urgent) < len(usual) / 2


async def test_background_work_yields_its_slot_and_still_gives_its_own_text(talk, reference):
    seeded = text(800, temperature=1, seed=5)
    job = talk.send(text(800), seeded, caller="job", background=True)
    await talk.calls[0].started()
    chats = talk.send(text(5), text(5), caller="person")
    events = await talk.events()
    assert endings(events)[:2] == chats
    again = Conversation(talk.client)
    again.send(text(800), seeded)
    undisturbed = await again.events()
    assert [text_of(events, id) for id in job] == [text_of(undisturbed, id) for id in job]
    assert text_of(events, job[0]).startswith(reference.text(P, 24, model="tiny").rstrip("\ufffd"))


async def test_a_server_with_its_own_policy_keeps_it(server):
    async with PlainClient(server.grpc, "as_set") as client:
        talk = Conversation(client)
        talk.send(*[text(200)] * 10, caller="flood", background=True)
        # Until then some wait to be tokenized, which takes turns too.
        await eventually(lambda: server.status("as_set").waiting >= 6)
        [few] = talk.send(text(100), caller="few")
        assert endings(await talk.events())[-1] == few
        call = await client.ask(text_input=P, sampling_parameters={"priority": 1})
    assert call.error.startswith("INVALID_ARGUMENT: priority needs")


async def test_the_log_and_the_metrics_tell_of_the_queue(server, talk):
    count = "triton_vllm:queue_time_seconds_count"
    talk.send(text(100), text(100))
    talk.send(text(7, n=2, temperature=1), label="late", caller="job", background=True)
    await talk.events()
    line = json.loads((await eventually(lambda: re.search('{"id": "late".*', server.log)))[0])
    assert (line["output_tokens"], line["ending"], line["class"]) == (14, "length", "background")
    assert 0 < line["queue_seconds"] < line["first_token_seconds"] <= line["total_seconds"]
    assert line["prompt_tokens"] > 0
    for name in ("interactive", "background"):
        await eventually(lambda name=name: server.metric(count, **{"class": name}))

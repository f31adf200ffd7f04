"""Drafts change no answer, by our own step or by vLLM's runner, which a GPU would use."""

import asyncio

import pytest

from tests.engine.streams import exchange
from tests.support.models import smollm, tiny
from tests.support.server import Server
from tests.support.waiting import wait_until
from triton_vllm_client import Client
from triton_vllm_protocol.events import Delta
from triton_vllm_protocol.requests import Generate, Resume

TEXT = (
    "The keeper climbed the narrow stairs every evening, trimmed the wick, polished the great lens "
    "with a soft cloth, and wrote the weather in a book that nobody else would ever read."
)
COPY = f"Text: {TEXT}\nThe same text: {TEXT}\nThe same text again:"
KEYS = ["mentions_delivery_time", "customer_would_recommend"]
SCHEMA = {"type": "object", "properties": {key: {"type": "boolean"} for key in KEYS}}
SCHEMA |= {"required": KEYS, "additionalProperties": False}
CASES = {
    "greedy": (COPY, {}),
    "an adapter": (COPY, {"lora": "alpha"}),
    "seeded": (COPY, {"temperature": 0.7, "top_p": 0.9, "seed": 1, "n": 2}),
    "logprobs": (COPY, {"logprobs": 2}),
    "a stop string": (COPY, {"stop": ["soft cl"]}),
    "a stop token": (COPY, {"stop_token_ids": [30], "min_tokens": 10}),
    "penalties": (COPY, {"frequency_penalty": 0.3, "repetition_penalty": 1.05}),
    "bad words": (COPY, {"bad_words": ["great lens"]}),
    "a schema": (f"The keys {KEYS} in JSON: ", {"structured_outputs": {"json": SCHEMA}}),
    "a regex": (COPY, {"structured_outputs": {"regex": "[A-Za-z ,]{80}[.]"}}),
}
AS_ON_A_GPU = {
    "speculative_config": {
        "method": "custom_class",
        "model": "triton_vllm_server.engine.scheduling.speculation.NoProposals",
        "num_speculative_tokens": 24,
    },
    "additional_config": {"triton_vllm_speculation": True},
}


@pytest.fixture(scope="module")
def server():
    models = {"on": smollm(["alpha"]), "off": smollm(["alpha"], speculation=False)}
    with Server(models | {"vllm": tiny(**AS_ON_A_GPU)}, env={"OMP_NUM_THREADS": "1"}) as running:
        yield running


def accepted(server, model):
    return server.metric("vllm:spec_decode_num_accepted_tokens_total", model=model)


async def choices(server, model, prompt, fields):
    async with Client(server.grpc, model=model) as client:
        answer = await client.generate(prompt, **{"temperature": 0, "max_tokens": 48} | fields)
    return answer.choices


@pytest.mark.parametrize("case", CASES)
async def test_an_answer_is_exactly_the_same_with_drafts(server, case):
    before = accepted(server, "on")
    assert await choices(server, "on", *CASES[case]) == await choices(server, "off", *CASES[case])
    wait_until(lambda: accepted(server, "on") > before + 2, "accepted drafts", 10)
    assert not accepted(server, "off")


async def test_and_in_a_mixed_batch(server, reference):
    on, off = [
        await asyncio.gather(*(choices(server, model, *case) for case in CASES.values()))
        for model in ("on", "off")
    ]
    assert on == off and on[0][0].text == reference.text(COPY, 48)


async def test_vllms_runner_takes_our_drafts_and_a_hand_over(server, reference):
    prompt, fields = "one, two, three, one, two,", {"max_tokens": 200, "ignore_eos": True}
    [whole] = await choices(server, "vllm", prompt, fields)
    assert whole.token_ids[:48] == reference.greedy(prompt, 48, model="tiny").token_ids
    seeded = {"temperature": 1, "seed": 1, "max_tokens": 60, "ignore_eos": True}
    request = Generate([prompt], sampling=seeded, resume=[Resume(whole.token_ids[:50])])
    events, failure = await exchange(server, request, "vllm")
    assert failure is None
    assert sum(len(each.token_ids) for each in events if isinstance(each, Delta)) == 10
    wait_until(lambda: accepted(server, "vllm") >= 40, "accepted drafts", 10)

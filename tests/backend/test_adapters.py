"""Adapters and the base model in one batch. Both models here have every slot filled."""

import asyncio
import json

import pytest

PROMPTS = ["The capital of France is", "Once upon a time"]


@pytest.mark.parametrize(
    ("model", "adapters"),
    [
        pytest.param("vllm_model", ["alpha", "beta"], marks=pytest.mark.extended),
        ("tiny", ["gamma", "delta"]),
    ],
)
async def test_interleaved_requests_each_get_their_own_models_text(
    client, reference, model, adapters
):
    cases = [(prompt, lora) for prompt in PROMPTS for lora in (adapters[0], None, adapters[1])]
    expected = [reference.text(prompt, 16, model=model, lora=lora) for prompt, lora in cases]
    assert len(set(expected)) == len(cases)
    calls = [
        client.send(
            model=model,
            text_input=prompt,
            stream=True,
            sampling_parameters={"temperature": 0, "lora_name": lora},
        )
        for prompt, lora in cases
    ]
    await asyncio.gather(*(call.result() for call in calls))
    assert [call.text for call in calls] == expected


async def test_prompts_are_scored_in_a_batch_with_adapters(client, reference):
    cases = [(prompt, lora) for prompt in PROMPTS for lora in ("gamma", None, "delta")]
    calls = [
        client.send(
            model="tiny",
            text_input=prompt,
            sampling_parameters={"max_tokens": 1, "lora_name": lora},
            return_prompt_logprobs=True,
        )
        for prompt, lora in cases
    ]
    for call, (prompt, lora) in zip(calls, cases, strict=True):
        assert (await call.result()).error is None
        first, *places = json.loads(call.responses[0]["prompt_logprobs"][0])
        ids = reference.token_ids(prompt, model="tiny")[1:]
        scores = [place[str(token)]["logprob"] for place, token in zip(places, ids, strict=True)]
        expected = reference.prompt_logprobs(prompt, model="tiny", lora=lora)
        assert first is None and scores == pytest.approx(expected[1:], abs=0.01)

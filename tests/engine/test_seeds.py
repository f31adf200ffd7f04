"""Seeded sampling, whatever else is in the batch."""

import json

from tests.engine.streams import COMPLETIONS, exchange
from triton_vllm_protocol.requests import Http


async def test_a_seeded_prompt_that_is_split_over_steps_gets_its_usual_answer(stack):
    async def answers(copies):
        length = stack.status("tiny").context_length - 100
        fields = {"seed": 5, "max_tokens": 8, "ignore_eos": True, "prompt_logprobs": 0}  # no cache
        body = json.dumps(fields | {"prompt": [[7] * length] * copies}).encode()
        (_, *body_parts), _ = await exchange(stack, Http(COMPLETIONS, body, "tiny"), "tiny")
        reply = json.loads(b"".join(part.data for part in body_parts))
        return [choice["text"] for choice in reply["choices"]]

    # Together they overflow a step's budget of tokens, which is no multiple of their length.
    assert await answers(6) == await answers(1) * 6

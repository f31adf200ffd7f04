"""Seeded sampling, whatever else is in the batch."""

from tests.engine.streams import COMPLETIONS, exchange
from tests.support.carrier import codec, whole_reply


async def test_a_seeded_prompt_that_is_split_over_steps_gets_its_usual_answer(stack):
    async def answers(copies):
        length = stack.status("tiny").context_length - 100
        fields = {"seed": 5, "max_tokens": 8, "ignore_eos": True, "prompt_logprobs": 0}  # no cache
        reading = codec(COMPLETIONS, fields | {"prompt": [[7] * length] * copies})
        reply = whole_reply(reading, (await exchange(stack, reading.request, "tiny"))[0])
        return [choice["text"] for choice in reply["choices"]]

    # Together they overflow a step's budget of tokens, which is no multiple of their length.
    assert await answers(6) == await answers(1) * 6

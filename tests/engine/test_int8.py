"""`weight_bits` 8 in a real engine. `benchmarks.perplexity` measures it on a trained model."""

from triton_vllm_client import Client

PROMPT = "eight bits are enough for most of the weights of a small model"


async def test_scores_are_near_float32s_and_not_the_same(stack, reference):
    async with Client(stack.grpc, model="int8") as client:
        answer = await client.generate(PROMPT, max_tokens=1, prompt_logprobs=0)
    scores = [next(iter(each.values())).logprob for each in answer.prompt_logprobs[1:]]
    expected = reference.prompt_logprobs(PROMPT, model="tiny")[1:]
    errors = [abs(score - exact) for score, exact in zip(scores, expected, strict=True)]
    assert 1e-4 < sum(errors) / len(errors) < 0.02 * (max(expected) - min(expected))

from statistics import mean

import openai
import pytest

from tests.gateway.samples import COUNTED, COUNTING

TINY_CONTEXT = 2048


@pytest.fixture
def complete(client):
    def create(prompt=COUNTING, model="vllm_model", **fields):
        fields = {"max_tokens": 5, "temperature": 0} | fields
        reply = client.completions.create(model=model, prompt=prompt, **fields)
        return list(reply) if fields.get("stream") else reply

    return create


def joined(chunks, index=0):
    return "".join(c.text for chunk in chunks for c in chunk.choices if c.index == index)


def test_whole_and_streamed_agree_with_usage(complete):
    whole = complete()
    chunks = complete(stream=True, stream_options={"include_usage": True})

    assert whole.choices[0].text == joined(chunks) == COUNTED
    assert whole.choices[0].finish_reason == "length"
    for usage in (whole.usage, chunks[-1].usage):
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (8, 5, 13)


def test_token_ids_and_lists_of_prompts_keep_their_order(complete, reference):
    prompts = [COUNTING, "The capital of France is"]
    expected = [reference.text(prompt, 5) for prompt in prompts]
    token_ids = [reference.token_ids(prompt) for prompt in prompts]

    assert complete(token_ids[0]).choices[0].text == expected[0]
    for batch in (prompts, token_ids):
        assert [choice.text for choice in complete(batch).choices] == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_first_token_that_ends_the_request_gives_an_empty_text(complete, stream):
    reply = complete(model="tiny", logit_bias={"1": 100}, stream=stream)
    (choice,) = (reply[-1] if stream else reply).choices
    assert (choice.text, choice.finish_reason) == ("", "stop")


def test_each_seeded_choice_ends_once_and_streams_the_same_text(complete):
    fields = {"n": 3, "seed": 7, "stop": [","], "temperature": 1.5, "max_tokens": 8}
    texts = [choice.text for choice in complete(**fields).choices]
    chunks = complete(stream=True, **fields)

    assert [joined(chunks, index) for index in range(3)] == texts
    ended = [c.index for chunk in chunks for c in chunk.choices if c.finish_reason]
    assert sorted(ended) == [0, 1, 2]
    assert len(set(texts)) > 1


@pytest.mark.parametrize("fields", [{"stop": " seven"}, {"stop": [" seven"], "max_tokens": "64"}])
def test_stop_and_max_tokens_in_either_form(complete, fields):
    assert complete(**{"max_tokens": 64} | fields).choices[0].text == " five, six,"


def test_penalties_discourage_repeats(complete):
    plain = complete(max_tokens=10)
    penalised = complete(max_tokens=10, frequency_penalty=2, presence_penalty=2)
    assert penalised.choices[0].text.count(",") < plain.choices[0].text.count(",")


def test_logit_bias_is_clamped(complete, reference):
    one, other = reference.token_ids(" five cat")
    reply = complete(max_tokens=1, logit_bias={str(one): 100, str(other): 1e9})
    assert reply.choices[0].text == " five"  # the model's own lead decides between equal biases


def test_logprobs_equal_transformers(complete, reference):
    logprobs = complete(logprobs=2).choices[0].logprobs
    assert logprobs.token_logprobs == pytest.approx(
        reference.greedy(COUNTING, 5).logprobs, abs=0.01
    )
    assert [len(rivals) for rivals in logprobs.top_logprobs] == [2] * 5


@pytest.mark.parametrize(("model", "lora"), [("vllm_model", None), ("alpha", "alpha")])
def test_prompt_scores_equal_transformers(complete, reference, model, lora):
    prompts = [COUNTING, "The capital of France is Paris.", "Water boils when it is heated."]
    reply = complete(prompts, model, echo=True, logprobs=1, max_tokens=0)

    assert reply.usage.completion_tokens == 0
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        first, *scores = choice.logprobs.token_logprobs
        assert (choice.text, first) == (prompt, None)
        assert scores == pytest.approx(reference.prompt_logprobs(prompt, lora=lora)[1:], abs=0.01)


def test_streamed_scoring_counts_no_completion_token(complete):
    usage = {"include_usage": True}
    chunks = complete(echo=True, logprobs=1, max_tokens=0, stream=True, stream_options=usage)
    assert (joined(chunks), chunks[-1].usage.completion_tokens) == (COUNTING, 0)


@pytest.mark.parametrize("as_token_ids", [False, True])
def test_echo_gives_the_prompt_once(complete, reference, as_token_ids):
    prompt = reference.token_ids(COUNTING) if as_token_ids else COUNTING
    assert complete(prompt, echo=True).choices[0].text == COUNTING + COUNTED
    assert joined(complete(prompt, echo=True, stream=True)) == COUNTING + COUNTED


def test_null_max_tokens_fills_each_prompts_context(gateway):
    prompts = [[5] * (TINY_CONTEXT - 40), [6] * (TINY_CONTEXT - 3)]
    reply = gateway.json("/v1/completions", model="tiny", prompt=prompts, max_tokens=None)
    assert reply["usage"]["total_tokens"] == 2 * TINY_CONTEXT


def test_absent_max_tokens_is_sixteen(gateway):
    reply = gateway.json("/v1/completions", model="tiny", prompt="a", temperature=0)
    assert reply["usage"]["completion_tokens"] == 16


def test_best_of_returns_the_best_candidates_and_counts_them_all(complete):
    fields = {"model": "tiny", "seed": 3, "temperature": 1, "max_tokens": 6}
    candidates = complete(n=5, logprobs=0, **fields)
    ranked = sorted(candidates.choices, key=lambda c: -mean(c.logprobs.token_logprobs))
    best = complete(n=2, best_of=5, **fields)

    assert [(c.index, c.text, c.logprobs) for c in best.choices] == [
        (0, ranked[0].text, None),
        (1, ranked[1].text, None),
    ]
    assert best.usage == candidates.usage


def test_beam_search_gives_the_best_beam_first(complete):
    reply = complete(n=2, max_tokens=3, extra_body={"use_beam_search": True})
    assert reply.choices[0].text == " five, six"
    assert len(reply.choices) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_beyond_the_context_fails_alone(complete, stream):
    assert complete().choices[0].text == COUNTED
    with pytest.raises(openai.BadRequestError, match="2048"):
        complete("word " * 3000, stream=stream)
    assert complete().choices[0].text == COUNTED


@pytest.mark.parametrize(
    ("name", "lora"), [("alpha", "alpha"), ("beta", "beta"), ("tuned", "alpha")]
)
def test_a_reply_names_the_adapter_that_answered(complete, reference, name, lora):
    prompt = "My favourite thing is"
    chunks = complete(prompt, name, max_tokens=12, stream=True)

    assert {chunk.model for chunk in chunks} == {lora}
    assert joined(chunks) == reference.text(prompt, 12, lora=lora) != reference.text(prompt, 12)


@pytest.mark.parametrize("stream", [False, True])
def test_an_unknown_adapter_is_not_found(complete, stream):
    with pytest.raises(openai.NotFoundError, match="did you mean 'alpha'"):
        complete(model="alpah", stream=stream)

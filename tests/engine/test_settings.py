"""Settings are honoured or refused by name, alike on every way in."""

import pytest

from tests.engine.streams import CHAT, COMPLETIONS, MESSAGES, RESPONSES, exchange
from tests.gateway.samples import QUESTION
from tests.support.carrier import codec, whole_reply
from triton_vllm_client import InvalidArgumentError
from triton_vllm_protocol.errors import Reason
from triton_vllm_protocol.requests import Chat, Embed, Generate

BODIES = {
    COMPLETIONS: {"prompt": "a", "max_tokens": 2},
    CHAT: {"messages": QUESTION, "max_tokens": 2},
    MESSAGES: {"messages": QUESTION, "max_tokens": 2},
    RESPONSES: {"input": "a", "max_output_tokens": 2},
}
TENSORS = "tensors"
WAYS_IN = [TENSORS, *BODIES]


def request_for(way, fields):
    if way == TENSORS:
        return Generate(["a"], sampling={"max_tokens": 2} | fields)
    return codec(way, BODIES.get(way, {}) | fields).request


async def reply(stack, way, fields, model="vllm_model"):
    events, failure = await exchange(stack, request_for(way, fields), model)
    assert failure is None
    return (
        events if way == TENSORS else whole_reply(codec(way, BODIES.get(way, {}) | fields), events)
    )


async def refusal(stack, way, fields, model="vllm_model"):
    try:
        _, failure = await exchange(stack, request_for(way, fields), model)
    except InvalidArgumentError as error:  # by its codec
        return error.message
    assert failure.error.startswith("INVALID_ARGUMENT")
    return failure.error


@pytest.mark.parametrize("way", WAYS_IN)
async def test_priority_needs_no_setting(stack, way):
    await reply(stack, way, {"priority": 1})


async def test_an_embeddings_priority_needs_no_setting(stack):
    assert (await reply(stack, "/v1/embeddings", {"input": "a", "priority": 1}, "embedder"))["data"]


@pytest.mark.parametrize(
    ("way", "fields", "expected"),
    [
        (MESSAGES, {"n": 2}, "n is not supported on /v1/messages"),
        (MESSAGES, {"logprobs": 1}, "logprobs is not supported on /v1/messages"),
        (RESPONSES, {"max_tokens": 5}, "max_tokens is not supported on /v1/responses"),
        (RESPONSES, {"use_beam_search": True}, "use_beam_search is not supported on /v1/responses"),
        *[
            (way, fields, expected)
            for way in (TENSORS, COMPLETIONS, CHAT)
            for fields, expected in [
                ({"length_penalty": 2}, "length_penalty needs use_beam_search"),
                ({"use_beam_search": True, "stop": "a"}, "stop cannot be used with"),
                ({"use_beam_search": True, "n": 11}, "n is 11, but a beam is at most half"),
            ]
        ],
    ],
    ids=str,
)
async def test_a_setting_that_would_be_dropped_is_refused(stack, way, fields, expected):
    assert expected in await refusal(stack, way, fields)


@pytest.mark.parametrize("way", WAYS_IN)
async def test_a_setting_that_changes_nothing_is_taken(stack, way):
    await reply(stack, way, {"n": 1, "length_penalty": 1, "bad_words": [], "min_tokens": 0})


@pytest.mark.parametrize("way", [TENSORS, COMPLETIONS, CHAT, MESSAGES])
async def test_what_overflows_the_gpu_runners_tables_is_refused(stack, way):
    stops = {"min_tokens": 1, "stop_token_ids": list(range(100, 228))}
    assert "stop_token_ids comes to 129 tokens" in await refusal(stack, way, stops)
    await reply(stack, way, stops | {"stop_token_ids": list(range(100, 227))})
    await reply(stack, way, stops | {"min_tokens": 0})
    # Each has 512 tokens, and as many after a blank.
    await reply(stack, way, {"bad_words": ["a" + " a" * 511]})
    too_long = {"bad_words": ["a" + " a" * 512]}
    assert "bad_words comes to 1026 tokens" in await refusal(stack, way, too_long)


async def test_a_prompt_that_fills_the_context_is_told_the_limit(stack, reference):
    limit = stack.status("vllm_model").context_length
    overhead = len(reference.token_ids([{"role": "user", "content": "a"}])) - 1
    full = [{"role": "user", "content": "a" + " a" * (limit - overhead - 1)}]
    for request in [
        Generate([Chat(full)]),
        Generate([[5] * limit], sampling={"use_beam_search": True}),
        Generate([[5] * (limit + 1)]),
        Generate(["a " * limit * 200]),
        request_for(CHAT, {"messages": full, "max_tokens": None}),
        request_for(COMPLETIONS, {"prompt": [5] * limit, "max_tokens": 0, "echo": True}),
    ]:
        _, failure = await exchange(stack, request)
        assert failure.reason == Reason.CONTEXT_LENGTH, failure
        assert f"maximum context length is {limit} tokens" in failure.error


async def test_a_malformed_tool_call_is_the_callers_fault(stack):
    _, failure = await exchange(stack, Generate([Chat([{"role": "assistant", "tool_calls": 5}])]))
    assert failure.error.startswith("INVALID_ARGUMENT: messages[0].tool_calls must be")


@pytest.mark.parametrize("as_blocks", [False, True])
async def test_a_last_assistant_message_is_continued(stack, as_blocks):
    begun = "Monday, Tuesday, Wednes"
    content = [{"type": "text", "text": begun}] if as_blocks else begun
    asking = {"role": "user", "content": "List the days of the week."}
    fields = {"messages": [asking, {"role": "assistant", "content": content}]}
    fields |= {"temperature": 0, "max_tokens": 8}
    continuing = {"continue_final_message": True, "add_generation_prompt": False}
    chat = await reply(stack, CHAT, fields | continuing)
    (block,) = (await reply(stack, MESSAGES, fields))["content"]
    assert block["text"] == chat["choices"][0]["message"]["content"]
    assert "Monday" not in block["text"]


async def test_messages_take_chats_sampling_fields(stack):
    fields = {"temperature": 1.5, "seed": 3, "frequency_penalty": 1, "max_tokens": 12}
    chat = await reply(stack, CHAT, fields)
    (block,) = (await reply(stack, MESSAGES, fields))["content"]
    assert block["text"] == chat["choices"][0]["message"]["content"]


@pytest.mark.parametrize("fields", [{"truncate_prompt_tokens": 100}, {"dimensions": 384}], ids=str)
async def test_embeddings_are_the_same_on_every_way_in(stack, reference, fields):
    kept = "red " * 98  # with the two special tokens, 100
    text = kept + "blue " * 500 * ("dimensions" not in fields)
    request = Embed([text], dict(fields))
    request.dimensions = request.sampling.pop("dimensions", None)
    (vector,), _ = await exchange(stack, request, "embedder")
    (item,) = (await reply(stack, "/v1/embeddings", {"input": text} | fields, "embedder"))["data"]
    assert vector.prompt_tokens == 100
    assert vector.values == pytest.approx(item["embedding"], abs=1e-5)
    assert vector.values == pytest.approx(reference.embedding(kept), abs=1e-3)

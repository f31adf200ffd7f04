"""Properties that hold for every codec, however an answer is cut into deltas."""

import contextlib
import json

import pytest
from anthropic.lib.streaming._messages import accumulate_event
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response

from tests.gateway.process import split_events
from tests.support.carrier import codec, streamed_reply, whole_reply
from triton_vllm_protocol.dialects.routes import ROUTES
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.events import CallPiece, Delta, Started
from triton_vllm_protocol.sampling import FIELDS

CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 9}
NAMES = [*FIELDS, "messages", "prompt", "input", "tools", "tool_choice", "stream", "system"]
NAMES += ["response_format", "text", "documents", "query", "thinking", "role", "content", "type"]
NAMES += ["stream_options", "reasoning", "echo", "include", "tokens", "function", "name"]
WORDS = ["user", "assistant", "text", "function", "tool_use", "tool_result", "image", "reasoning"]
values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.sampled_from(["", "{", *WORDS]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=3)
    ),
    max_leaves=6,
)
pieces = st.lists(st.text(min_size=1, max_size=3), max_size=3)


@st.composite
def answers(draw):
    """Its reasoning, its text, its calls' arguments, and its events."""
    thoughts, texts = draw(pieces), draw(pieces)
    deltas = [Delta(0, 0, "", [7], reasoning=each) for each in thoughts]
    deltas += [Delta(0, 0, each, [7]) for each in texts]
    calls = draw(
        st.lists(st.dictionaries(st.text(max_size=2), st.integers(0, 9), max_size=2), max_size=2)
    )
    for index, arguments in enumerate(map(json.dumps, calls)):
        cut = draw(st.integers(0, len(arguments)))
        for piece in (
            CallPiece(index, arguments[:cut], f"id{index}", "f"),
            CallPiece(index, arguments[cut:]),
        ):
            deltas.append(Delta(0, 0, "", [7], calls=[piece]))
    deltas.append(Delta(0, 0, "", [7], "tool_calls" if calls else "stop"))
    return "".join(thoughts), "".join(texts), calls, [Started(0, 5, cached_tokens=2), *deltas]


def both(path, body, events):
    stream = streamed_reply(codec(path, body | {"stream": True}), events)
    return whole_reply(codec(path, body), events), split_events(stream)


@pytest.mark.parametrize("path", [path for path, kind in ROUTES.items() if kind.example])
@settings(max_examples=60)
@given(st.dictionaries(st.sampled_from(NAMES), values, max_size=2))
def test_any_body_is_read_or_refused_in_one_sentence(path, changes):
    with contextlib.suppress(InvalidArgumentError):
        assert codec(path, ROUTES[path].example | changes).request.prompts


@given(answers())
def test_openais_client_reads_the_same_chat_from_chunks_as_from_the_whole(answer):
    thought, text, calls, events = answer
    whole, chunks = both("/v1/chat/completions", CHAT, events)
    state = ChatCompletionStreamState()
    for chunk in chunks[:-1]:
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    for reply in ChatCompletion.model_validate(whole), state.current_completion_snapshot:
        said = reply.choices[0].message
        assert (getattr(said, "reasoning", ""), said.content or "") == (thought, text)
        assert [json.loads(call.function.arguments) for call in said.tool_calls or ()] == calls
    assert whole["usage"]["prompt_tokens_details"] == {"cached_tokens": 2}


@given(answers())
def test_anthropics_client_reads_the_same_blocks_from_events_as_from_the_whole(answer):
    thought, text, calls, events = answer
    whole, stream = both("/v1/messages", CHAT, events)
    message, buffers = None, {}
    for event in stream:
        message = accumulate_event(event=event, current_snapshot=message, json_bufs=buffers)
    for reply in whole, message.to_dict():
        said = [b.get("thinking") or b.get("text", b.get("input")) for b in reply["content"]]
        assert [each for each in said if each != ""] == [*filter(None, (thought, text)), *calls]
        assert reply["usage"] == whole["usage"] | {"input_tokens": 3, "cache_read_input_tokens": 2}


@given(answers())
def test_a_responses_deltas_add_up_to_its_output(answer):
    thought, text, calls, events = answer
    whole, stream = both("/v1/responses", {"input": "a"}, events)
    assert [event["sequence_number"] for event in stream] == list(range(len(stream)))
    deltas = "".join(event.get("delta", "") for event in stream)
    assert deltas == thought + text + "".join(map(json.dumps, calls))
    for reply in map(Response.model_validate, (whole, stream[-1]["response"])):
        made = [json.loads(item.arguments) for item in reply.output if item.type == "function_call"]
        assert (reply.output_text, made) == (text, calls)

"""Streamed requests of every route and kind, and what must not change when one is moved."""

from collections import defaultdict

import msgspec
import pytest

from tests.gateway.samples import CITY, COUNTING, WEATHER
from tests.support.carrier import events_of
from tests.support.plain import PlainClient
from triton_vllm_protocol.carrier import VERSION, Batch, Frame, Submission
from triton_vllm_protocol.events import Accepted, Failed

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"

STORY = "Tell me a long story about a lighthouse."
SEEDED = {"temperature": 0.9, "seed": 7}
PENALTIES = {"presence_penalty": 1.5, "frequency_penalty": 1.0}
REVIEW = {
    "type": "object",
    "properties": {"title": {"type": "string", "maxLength": 30}, "stars": {"enum": [1, 2, 3]}},
    "required": ["title", "stars"],
    "additionalProperties": False,
}
SAMPLING = {
    "greedy": {},
    "seed": SEEDED,
    "choices": SEEDED | {"n": 3, "stop": [". ", " and the"], "logprobs": 1},
    "penalties": PENALTIES,
    "repetition_penalty": {"repetition_penalty": 1.4, "min_tokens": 20},
    "bad_words": {"bad_words": ["seven, eight", "nine"]},
    "schema": {"structured_outputs": {"json": REVIEW}},
}
"""For the tensors and the SDK, on COUNTING."""


def http_cases(length, stop="ten, eleven"):
    """Each case's path and body."""
    asking = [{"role": "user", "content": STORY}]
    weather = [{"role": "user", "content": "What is the weather in Rome?"}]
    greedy = {"stream": True, "temperature": 0}
    counted = greedy | {"max_tokens": length, "stream_options": {"include_usage": True}}
    text, chat = counted | {"prompt": COUNTING}, counted | {"messages": asking}
    response = greedy | {"input": STORY, "max_output_tokens": length}
    message = greedy | {"messages": asking, "max_tokens": length}
    room = max(length, 64)  # for a whole call
    schema = {"type": "json_schema", "json_schema": {"name": "review", "schema": REVIEW}}
    prompts = [COUNTING, "Once upon a time", "日本の首都は"]
    return {
        "completion": (COMPLETIONS, text | {"stop": [stop]}),
        "prompts": (COMPLETIONS, text | SEEDED | {"prompt": prompts, "n": 2}),
        "echo": (COMPLETIONS, text | {"prompt": prompts[:2], "echo": True, "logprobs": 2}),
        "scoring": (COMPLETIONS, text | {"prompt": prompts, "echo": True, "max_tokens": 0}),
        "bad words": (COMPLETIONS, text | SAMPLING["bad_words"]),
        "chat": (CHAT, chat | {"logprobs": True}),
        "chat choices": (CHAT, chat | SEEDED | {"n": 3, "stop": [","]}),
        "chat penalties": (CHAT, chat | PENALTIES),
        "chat schema": (CHAT, chat | {"response_format": schema}),
        "chat tool": (
            CHAT,
            chat
            | {"messages": weather, "max_tokens": room}
            | {"tools": [WEATHER], "tool_choice": WEATHER, "parallel_tool_calls": False},
        ),
        "response": (RESPONSES, response | SEEDED),
        "response tool": (
            RESPONSES,
            response
            | {"input": weather, "max_output_tokens": room}
            | {"tools": [{"type": "function", "name": "weather", "parameters": REVIEW}]}
            | {"tool_choice": {"type": "function", "name": "weather"}},
        ),
        "message": (MESSAGES, message),
        "message tool": (
            MESSAGES,
            message
            | {"messages": weather, "max_tokens": room}
            | {"tools": [{"name": "weather", "input_schema": CITY}]}
            | {"tool_choice": {"type": "tool", "name": "weather"}},
        ),
    }


async def exchange(server, request, model="vllm_model"):
    """Send one request on a carrier, past the SDK. Return its events, and its failure if any."""
    encode = msgspec.msgpack.encode
    batch = Batch(str(id(request)), [Submission(1, msgspec.Raw(encode(request)))], version=VERSION)
    async with PlainClient(server.grpc, model) as client:
        call = await client.ask(carrier=encode(batch))
    frames = [msgspec.msgpack.decode(data, type=Frame) for (data,) in call.column("frame")]
    *events, ending = [e for frame in frames for e in events_of(frame) if type(e) is not Accepted]
    return events, ending if isinstance(ending, Failed) else None


_NAMES = {"id", "item_id", "call_id", "created", "created_at", "signature"}
_PIECES = {"text", "content", "reasoning", "arguments", "delta", "thinking", "partial_json"}
_ENDINGS = {"finish_reason", "stop_reason", "usage"}


def assert_same_answer(events, expected, ignoring=()):
    """The same texts, endings and usage, and as many ids, however the stream is cut in pieces."""
    (facts, numbers), (right_facts, right_numbers) = (
        _digest(each, {"top_logprobs", "sequence_number", *ignoring}) for each in (events, expected)
    )
    assert facts == right_facts
    assert numbers == {path: pytest.approx(each, abs=0.01) for path, each in right_numbers.items()}
    counted = [event["sequence_number"] for event in events if "sequence_number" in event]
    assert counted == list(range(len(counted)))


def _digest(events, ignored):
    values = defaultdict(list)
    for event in events:
        kind = event.get("type", "chunk") if isinstance(event, dict) else event
        for path, value in _leaves((kind,), event, ignored):
            values[path].append(value)
    facts, numbers, names = {}, {}, set()
    for path, each in values.items():
        if path[-1] in _NAMES:
            facts[path] = len(set(each))
            names.update(each)
        elif path[-1] in _PIECES:
            facts[path] = "".join(each)
        elif "logprobs" in path and isinstance(each[0], float):
            numbers[path] = each
        elif "logprobs" in path or _ENDINGS.intersection(path) or path == ("[DONE]",):
            facts[path] = each
        else:
            facts[path] = set(each)
    return facts | {"names": len(names)}, numbers


def _leaves(path, node, ignored):
    if isinstance(node, dict):
        for key, value in node.items():
            if key not in ignored:
                yield from _leaves((*path, node.get("index"), key), value, ignored)
    elif isinstance(node, list):
        for item in node:
            yield from _leaves(path, item, ignored)
    elif node is not None:
        yield path, node

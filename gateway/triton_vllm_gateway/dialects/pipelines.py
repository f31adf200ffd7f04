"""OpenAI's completions and chat on a model that has only tensors, such as an ensemble.

vLLM's handlers are out of reach there, so this writes the replies, and refuses what they lack.
"""

import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any, Final

from msgspec.json import encode
from starlette.responses import Response

from triton_vllm_client import Choice, Chunk, Prompt, Stream, Usage
from triton_vllm_gateway.api import Api
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.responses import event_stream, json_response
from triton_vllm_protocol import tensors
from triton_vllm_protocol.errors import FailedPreconditionError, InvalidArgumentError
from triton_vllm_protocol.model_names import Target
from triton_vllm_protocol.sampling import FIELDS, MODEL_DEFAULTS, asked_for
from triton_vllm_protocol.tasks import CHAT, COMPLETIONS
from triton_vllm_protocol.values import boolean, brief, json_object, refusal

_COMPLETION_TOKENS: Final = 16  # OpenAI's default
_NO_BEARING: Final = ("model", "service_tier", "user", "metadata", "store", "parallel_tool_calls")
_REFUSED: Final = ("logprobs", "prompt_logprobs", "logprob_token_ids", "lora_name")


async def answer_by_pipeline(api: Api, request: ApiRequest, target: Target) -> Response:
    path, inputs = request.scope["path"], target.status.pipeline_inputs
    if path not in (COMPLETIONS, CHAT):
        raise InvalidArgumentError(
            f"{target.name!r} is a pipeline, which answers {COMPLETIONS} and {CHAT}, not {path}"
        )
    body = {name: value for name, value in request.fields().items() if value is not None}
    prompt = _chat(body.pop("messages", None), inputs) if path == CHAT else _text(body)
    streams = boolean("stream", body.pop("stream", False))
    counts = json_object("stream_options", body.pop("stream_options", {})).get("include_usage")
    options = _options(body, target) | target.address | request.labels
    if tensors.SAMPLING_PARAMETERS in inputs:
        usual = _COMPLETION_TOKENS if path == COMPLETIONS else None
        options["sampling"].setdefault("max_tokens", api.settings.default_max_tokens or usual)
    reply = _Reply(path == CHAT, streams, request.id, target.name)
    if streams:
        return event_stream(_events(api.client.stream(prompt, **options), reply, bool(counts)))
    with _as_the_callers_fault():
        whole = await api.client.generate(prompt, **options)
    return json_response(reply.holding(*whole.choices, usage=whole.usage))


class _Reply:
    def __init__(self, is_chat: bool, streams: bool, request_id: str, model: str) -> None:
        chat = "chat.completion.chunk" if streams else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{request_id}",
            "object": chat if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._field = ("delta" if streams else "message") if is_chat else "text"
        self._begun: set[int] = set()

    def holding(self, *choices: Choice | Chunk, usage: Usage | None = None) -> dict[str, Any]:
        """Counts that the pipeline does not report are left out, not given as 0."""
        reply = self._head | {"choices": list(map(self._choice, choices))}
        if usage and usage.total_tokens:
            names = ("prompt_tokens", "completion_tokens", "total_tokens")
            reply["usage"] = {name: getattr(usage, name) for name in names}
        return reply

    def _choice(self, choice: Choice | Chunk) -> dict[str, Any]:
        role = {} if choice.index in self._begun else {"role": "assistant"}
        self._begun.add(choice.index)
        return {
            "index": choice.index,
            self._field: choice.text if self._field == "text" else role | {"content": choice.text},
            "logprobs": None,
            "finish_reason": "stop" if choice.finish_reason == "unknown" else choice.finish_reason,
        }


async def _events(stream: Stream, reply: _Reply, counts: bool) -> AsyncGenerator[bytes, None]:
    with _as_the_callers_fault():
        async with stream:
            async for chunk in stream:
                yield b"data: %b\n\n" % encode(reply.holding(chunk))
    if counts and stream.usage.total_tokens:
        yield b"data: %b\n\n" % encode(reply.holding(usage=stream.usage))
    yield b"data: [DONE]\n\n"


@contextmanager
def _as_the_callers_fault() -> Iterator[None]:
    """The SDK says so when a request needs a tensor that the model lacks."""
    try:
        yield
    except FailedPreconditionError as error:
        raise InvalidArgumentError(error.message) from None


def _text(body: dict[str, Any]) -> Prompt:
    match prompt := body.pop("prompt", None):
        case str(text) | [str(text)]:
            return text
        case [int(), *_]:
            return list(prompt)
    raise refusal("a pipeline's prompt", "one text or one list of token ids", prompt)


def _chat(messages: Any, inputs: tuple[str, ...]) -> Prompt:
    if type(messages) is not list or not messages:
        raise refusal("messages", "a list of at least one message", messages)
    if tensors.MESSAGES in inputs:
        return messages
    turns = [_turn(f"messages[{place}]", message) for place, message in enumerate(messages)]
    if len(turns) == 1 and turns[0][0] == "user":
        return turns[0][1]
    return "".join(f"{role.capitalize()}: {text}\n" for role, text in turns) + "Assistant:"


def _turn(name: str, message: Any) -> tuple[str, str]:
    match message:
        case {"tool_calls": [_, *_]}:
            raise InvalidArgumentError(
                f"{name}.tool_calls cannot be put in a pipeline's text_input"
            )
        case {"role": str(role), "content": str(text)}:
            return role, text
        case {"role": str(role), "content": list(parts)}:
            return role, "\n".join(_part(f"{name}.content", part) for part in parts)
    raise refusal(name, "an object with a role and content", message)


def _part(name: str, part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise refusal(f"for a pipeline without messages, each part of {name}", "text", part)


def _options(body: dict[str, Any], target: Target) -> dict[str, Any]:
    """The SDK's arguments for the rest of the body. No field that asks for something is ignored."""
    if "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
    shape = body.pop("response_format", None)
    takes_sampling = tensors.SAMPLING_PARAMETERS in target.status.pipeline_inputs
    asked = asked_for(body) | {name for name in body.keys() - FIELDS.keys() if body[name]}
    asked -= {*_NO_BEARING, *["tool_choice"] * (body.get("tool_choice") in ("none", "auto"))}
    asked |= {"response_format"} if shape not in (None, {"type": "text"}) else set()
    honoured = {*FIELDS, "response_format"}.difference(_REFUSED)
    if refused := asked - honoured:
        raise InvalidArgumentError(f"a pipeline cannot honour {brief(min(refused))}")
    if asked and not takes_sampling:
        raise InvalidArgumentError(
            f"the pipeline {target.name!r} cannot honour {', '.join(sorted(asked))}: it has no "
            f"{tensors.SAMPLING_PARAMETERS} input"
        )
    # A neutral value goes too, since it wins over the model's own default.
    sent = asked | (body.keys() & MODEL_DEFAULTS if takes_sampling else set())
    sampling = {name: body[name] for name in sent & FIELDS.keys()}
    return {"sampling": sampling, "response_format": shape}

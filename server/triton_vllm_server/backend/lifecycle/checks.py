"""What every request passes before the engine sees it, however it arrived."""

import contextlib
from typing import Any

import msgspec

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.labels import read_labels
from triton_vllm_protocol.requests import (
    MAX_SEQUENCES,
    Chat,
    Embed,
    Generate,
    Label,
    Pool,
    Request,
    Rerank,
    Tool,
    Transcribe,
    text_bytes,
)
from triton_vllm_protocol.sampling import FIELDS, check_sampling
from triton_vllm_protocol.tasks import require_task
from triton_vllm_protocol.values import check_json, refusal
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.interface import EngineFacts


def check_request(request: Request, settings: Settings, facts: EngineFacts) -> None:
    """Raise `InvalidArgumentError`, or leave the request with exactly typed sampling fields."""
    require_task(request.task, facts.tasks)
    if structure := request.sampling.get("structured_outputs"):
        _check_size_as_json("structured_outputs", structure, settings)
    request.sampling = check_sampling(request.sampling)
    settings.check_size("n", request.sampling.get("n", 1), "max_n")
    if isinstance(request, Transcribe):
        if not request.audio:
            raise InvalidArgumentError("the audio is empty")
        hints = len(request.prompt) + len(request.hotwords or "")
        settings.check_size("the prompt", hints, "max_prompt_bytes")
        return settings.check_size("the audio file", len(request.audio), "max_audio_bytes")
    _check_prompt_count(request)
    for prompt in (*request.prompts, *getattr(request, "queries", ())):
        if isinstance(prompt, Chat):
            _check_chat(prompt, settings, facts)
    settings.check_size("the prompt", request.text_bytes(), "max_prompt_bytes")
    if isinstance(request, Generate):
        _check_generate(request, facts)
    elif isinstance(request, Label):
        read_labels("labels", request.labels)
    elif isinstance(request, Rerank):
        _check_queries(request, settings)
    elif isinstance(request, Embed) and request.dimensions is not None:
        FIELDS["max_tokens"]("dimensions", request.dimensions)
    return None


def _check_prompt_count(request: Request) -> None:
    if (sequences := request.sequences) > max(MAX_SEQUENCES, request.sampling.get("n", 1)):
        raise InvalidArgumentError(
            f"the request asks for {sequences} sequences; the limit is {MAX_SEQUENCES} a request"
        )
    chats = sum(isinstance(prompt, Chat) for prompt in request.prompts)
    takes_many = isinstance(request, Pool) or (
        isinstance(request, Generate) and not (chats or request.images)
    )
    is_mixed = 0 < chats < len(request.prompts) and not isinstance(request, Rerank)
    if not request.prompts or is_mixed or (len(request.prompts) > 1 and not takes_many):
        raise InvalidArgumentError("give one prompt, or several texts")


def _check_generate(request: Generate, facts: EngineFacts) -> None:
    if request.images:
        _require_vision(facts)
    if request.default_max_tokens is not None:
        FIELDS["max_tokens"]("default_max_tokens", request.default_max_tokens)
    if (points := request.resume) is None:
        return
    if len(points) != request.sequences or request.sampling.get("use_beam_search"):
        raise InvalidArgumentError(
            f"resume needs an entry for each of the {request.sequences} choices, and no beam search"
        )
    if (longest := max(len(point.token_ids) for point in points)) > facts.context_length:
        raise InvalidArgumentError(
            f"resume has {longest} token ids, where the context holds {facts.context_length}"
        )


def _check_queries(request: Rerank, settings: Settings) -> None:
    if len(request.queries) not in (1, len(request.prompts)):
        raise InvalidArgumentError("give one query, or one for each document")
    size = sum(map(text_bytes, request.queries)) * len(request.prompts) // len(request.queries)
    settings.check_size("the query, once for each document,", size, "max_prompt_bytes")


def _check_chat(prompt: Chat, settings: Settings, facts: EngineFacts) -> None:
    settings.check_size("the number of tools", len(prompt.tools), "max_tools")
    _check_size_as_json("messages", prompt, settings)
    check_json("messages", prompt.messages)
    if not isinstance(prompt.messages, list) or not prompt.messages:
        raise refusal("messages", "a list of at least one message", prompt.messages)
    for place, message in enumerate(prompt.messages):
        _check_message(f"messages[{place}]", message, facts)
    choice, names = prompt.tool_choice, [tool.name for tool in prompt.tools]
    if (choice == "required" and not names) or (
        isinstance(choice, Tool) and choice.name not in names
    ):
        raise InvalidArgumentError("tool_choice asks for a tool that is not among the tools")
    if prompt.thinking_budget is not None:
        FIELDS["thinking_token_budget"]("the thinking budget", prompt.thinking_budget)
    if prompt.tools or prompt.chat_template_kwargs:
        check_json("tools", [tool.parameters for tool in prompt.tools])
        check_json("chat_template_kwargs", prompt.chat_template_kwargs)


def _check_size_as_json(name: str, value: Any, settings: Settings) -> None:
    """Before any walk over it, which then names what is not JSON."""
    with contextlib.suppress(TypeError, RecursionError):
        settings.check_json_size(name, msgspec.json.encode(value))


def _check_message(name: str, message: Any, facts: EngineFacts) -> None:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise refusal(name, "an object with a role", message)
    calls, content = message.get("tool_calls"), message.get("content")
    if calls is not None and not (isinstance(calls, list) and all(map(_is_call, calls))):
        raise refusal(f"{name}.tool_calls", "a list of objects with a function", calls)
    if isinstance(content, list):
        for part in content:
            _check_part(f"{name}.content", part, facts)
    elif not (isinstance(content, str) or (content is None and message["role"] == "assistant")):
        raise refusal(f"{name}.content", "a string or a list of parts", content)


def _is_call(call: Any) -> bool:
    return isinstance(call, dict) and isinstance(call.get("function"), dict)


def _check_part(name: str, part: Any, facts: EngineFacts) -> None:
    match part:
        case {"type": "tool_reference", "name": str()}:
            return None
        case {"type": "text" | "refusal" | "thinking" as kind} if type(part.get(kind)) is str:
            return None
        case {"type": "image_url" | "audio_url" | "video_url" | "input_audio" as kind}:
            match kind, part.get(kind):
                case ("input_audio", {"data": str()}) | (_, str() | {"url": str()}):
                    return _require_vision(facts)
    raise refusal(f"each part of {name}", "text, or an image_url with a url", part)


def _require_vision(facts: EngineFacts) -> None:
    if not facts.takes_images:
        raise InvalidArgumentError(
            "image: this model takes text only; load a vision model, such as "
            "HuggingFaceTB/SmolVLM-256M-Instruct"
        )

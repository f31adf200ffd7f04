"""What every request passes before the engine sees it, however it arrived."""

import contextlib
from typing import Any

import msgspec

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.requests import (
    MAX_SEQUENCES,
    Chat,
    Embed,
    Generate,
    Pool,
    Prompt,
    Request,
    Rerank,
    Tool,
    Transcribe,
)
from triton_vllm_protocol.sampling import FIELDS, check_sampling
from triton_vllm_protocol.tasks import require_task
from triton_vllm_protocol.values import check_json, refusal
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.interface import EngineFacts

_BYTES_PER_TOKEN_ID = 4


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
    size = sum(_check_prompt(prompt, settings, facts) for prompt in request.prompts)
    settings.check_size("the prompt", size, "max_prompt_bytes")
    if isinstance(request, Generate):
        _check_generate(request, facts)
    elif isinstance(request, Rerank):
        _check_queries(request, settings, facts)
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


def _check_queries(request: Rerank, settings: Settings, facts: EngineFacts) -> None:
    if len(request.queries) not in (1, len(request.prompts)):
        raise InvalidArgumentError("give one query, or one for each document")
    size = sum(_check_prompt(query, settings, facts) for query in request.queries)
    size *= len(request.prompts) // len(request.queries)
    settings.check_size("the query, once for each document,", size, "max_prompt_bytes")


def _check_prompt(prompt: Prompt, settings: Settings, facts: EngineFacts) -> int:
    """Returns its size, without any pictures."""
    if not isinstance(prompt, Chat):
        return (
            len(prompt.encode()) if isinstance(prompt, str) else len(prompt) * _BYTES_PER_TOKEN_ID
        )
    settings.check_size("the number of tools", len(prompt.tools), "max_tools")
    _check_size_as_json("messages", prompt, settings)
    check_json("messages", prompt.messages)
    if not isinstance(prompt.messages, list) or not prompt.messages:
        raise refusal("messages", "a list of at least one message", prompt.messages)
    size = sum(
        _check_message(f"messages[{at}]", each, facts) for at, each in enumerate(prompt.messages)
    )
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
        size += len(msgspec.json.encode([prompt.tools, prompt.chat_template_kwargs]))
    return size


def _check_size_as_json(name: str, value: Any, settings: Settings) -> None:
    """Before any walk over it, which then names what is not JSON."""
    with contextlib.suppress(TypeError, RecursionError):
        settings.check_json_size(name, msgspec.json.encode(value))


def _check_message(name: str, message: Any, facts: EngineFacts) -> int:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise refusal(name, "an object with a role", message)
    calls, content = message.get("tool_calls"), message.get("content")
    if calls is not None and not (isinstance(calls, list) and all(map(_is_call, calls))):
        raise refusal(f"{name}.tool_calls", "a list of objects with a function", calls)
    if isinstance(content, str):
        return len(content.encode())
    if isinstance(content, list):
        return sum(_check_part(f"{name}.content", part, facts) for part in content)
    if content is not None or message["role"] != "assistant":
        raise refusal(f"{name}.content", "a string or a list of parts", content)
    return 0


def _is_call(call: Any) -> bool:
    return isinstance(call, dict) and isinstance(call.get("function"), dict)


def _check_part(name: str, part: Any, facts: EngineFacts) -> int:
    match part:
        case (
            {"type": "text", "text": str(said)}
            | {"type": "refusal", "refusal": str(said)}
            | {"type": "thinking", "thinking": str(said)}
            | {"type": "tool_reference", "name": str(said)}
        ):
            return len(said.encode())
        case {"type": "image_url" | "audio_url" | "video_url" | "input_audio" as kind}:
            match kind, part.get(kind):
                case ("input_audio", {"data": str()}) | (_, str() | {"url": str()}):
                    _require_vision(facts)
                    return 0
    raise refusal(f"each part of {name}", "text, or an image_url with a url", part)


def _require_vision(facts: EngineFacts) -> None:
    if not facts.takes_images:
        raise InvalidArgumentError(
            "image: this model takes text only; load a vision model, such as "
            "HuggingFaceTB/SmolVLM-256M-Instruct"
        )

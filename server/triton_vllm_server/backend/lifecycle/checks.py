"""What every request passes before the engine sees it, however it arrived."""

import contextlib
from typing import Any

import msgspec

from triton_vllm_protocol.errors import InvalidArgumentError, NotFoundError
from triton_vllm_protocol.requests import Embed, Generate, Http, Message, Request, Resume, Tokenize
from triton_vllm_protocol.sampling import FIELDS, check_sampling
from triton_vllm_protocol.tasks import ROUTES, require_task
from triton_vllm_protocol.values import brief, check_json, refusal
from triton_vllm_server.backend.wire.json_size import check_json_size
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.interface import EngineFacts

_BYTES_PER_TOKEN_ID = 4
_RESUME_TO_JSON = 4  # a stream's checkpoints hold its whole answer, logprobs and all


def check_request(request: Request, settings: Settings, facts: EngineFacts) -> None:
    """Raise `InvalidArgumentError`, or leave the request with exactly typed sampling fields."""
    if isinstance(request, Generate):
        _check_generate(request, settings, facts)
    elif isinstance(request, Embed):
        _check_embed(request, settings, facts)
    elif isinstance(request, Tokenize):
        _check_prompt(settings, facts, request.text, None, request.messages)
    else:
        _check_http(request, settings, facts)


def lora_name_of(request: Request) -> str | None:
    if isinstance(request, Generate):
        return request.sampling.get("lora_name")
    return request.lora_name if isinstance(request, Embed | Http) else ""


def _check_generate(request: Generate, settings: Settings, facts: EngineFacts) -> None:
    require_task("generate", facts.tasks)
    _check_prompt(settings, facts, request.text, request.token_ids, request.messages)
    if request.images:
        _require_vision(facts)
    if structure := request.sampling.get("structured_outputs"):
        _check_size_as_json("structured_outputs", structure, settings)
    sampling = request.sampling = check_sampling(request.sampling)
    settings.check_size("n", sampling.get("n", 1), "max_n")
    if request.resume is not None:
        _check_resume(request.resume, sampling, facts)


def _check_resume(
    resume: Resume | list[Resume], sampling: dict[str, Any], facts: EngineFacts
) -> None:
    points, choices = resume if isinstance(resume, list) else [resume], sampling.get("n", 1)
    if len(points) != choices or sampling.get("use_beam_search"):
        raise InvalidArgumentError(
            f"resume needs an entry for each of the {choices} choices, and no beam search"
        )
    if (longest := max(len(point.token_ids) for point in points)) > facts.context_length:
        raise InvalidArgumentError(
            f"resume has {longest} token ids, where the context holds {facts.context_length}"
        )


def _check_embed(request: Embed, settings: Settings, facts: EngineFacts) -> None:
    require_task("embed", facts.tasks)
    if isinstance(request.input, str):
        _check_prompt(settings, facts, request.input, None, None)
    else:
        _check_prompt(settings, facts, None, request.input, None)
    for name in ("dimensions", "truncate_prompt_tokens"):
        if (value := getattr(request, name)) is not None and not 0 < value < 1 << 31:
            raise refusal(name, "a positive integer", value)
    FIELDS["priority"]("priority", request.priority)


def _check_http(request: Http, settings: Settings, facts: EngineFacts) -> None:
    """The engine reads the body, since that can take long."""
    if (path := request.path) not in ROUTES:
        raise NotFoundError(f"there is no route {brief(path)}; the routes are {', '.join(ROUTES)}")
    require_task(ROUTES[path], facts.tasks)
    check_json_size("the body", request.body, settings)
    if bool(request.file) != (ROUTES[path] == "transcribe"):
        raise InvalidArgumentError(
            f"{path} takes no file" if request.file else "the audio is empty"
        )
    settings.check_size("the audio file", len(request.file), "max_audio_bytes")
    if len(request.resume) > (limit := _RESUME_TO_JSON * settings.max_json_bytes):
        raise InvalidArgumentError(f"resume has {len(request.resume)} bytes of at most {limit}")


def _check_prompt(
    settings: Settings,
    facts: EngineFacts,
    text: str | None,
    token_ids: list[int] | None,
    messages: list[Message] | None,
) -> None:
    if [text, token_ids, messages].count(None) != 2:
        raise InvalidArgumentError("give exactly one of text_input, input_token_ids and messages")
    if text is not None:
        size = len(text.encode())
    elif token_ids is not None:
        size = len(token_ids) * _BYTES_PER_TOKEN_ID
    else:
        _check_size_as_json("messages", messages, settings)
        size = _check_messages(messages, facts)
    settings.check_size("the prompt", size, "max_prompt_bytes")


def _check_size_as_json(name: str, value: Any, settings: Settings) -> None:
    """Before any walk over it, which then names what is not JSON."""
    with contextlib.suppress(TypeError, RecursionError):
        check_json_size(name, msgspec.json.encode(value), settings)


def _check_messages(messages: Any, facts: EngineFacts) -> int:
    """Return the size of their text."""
    check_json("messages", messages)
    if not isinstance(messages, list) or not messages:
        raise refusal("messages", "a list of at least one message", messages)
    size = 0
    for index, message in enumerate(messages):
        name = f"messages[{index}]"
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise refusal(name, "an object with a role", message)
        calls = message.get("tool_calls")
        if calls is not None and not (isinstance(calls, list) and all(map(_is_call, calls))):
            raise refusal(f"{name}.tool_calls", "a list of objects with a function", calls)
        content = message.get("content")
        if isinstance(content, str):
            size += len(content.encode())
        elif isinstance(content, list):
            size += sum(_check_part(f"{name}.content", part, facts) for part in content)
        elif content is not None or not calls:
            raise refusal(f"{name}.content", "a string or a list of parts", content)
    return size


def _is_call(call: Any) -> bool:
    return isinstance(call, dict) and isinstance(call.get("function"), dict)


def _check_part(name: str, part: Any, facts: EngineFacts) -> int:
    match part:
        case {"type": "text", "text": str(text)}:
            return len(text.encode())
        case {"type": "image_url", "image_url": {"url": str(url)}} if url.startswith("data:"):
            _require_vision(facts)
            return 0
    raise refusal(f"each part of {name}", "text, or an image_url with a data: URL", part)


def _require_vision(facts: EngineFacts) -> None:
    if not facts.takes_images:
        raise InvalidArgumentError(
            "image: this model takes text only; load a vision model, such as "
            "HuggingFaceTB/SmolVLM-256M-Instruct"
        )

"""Which requests may reach vLLM's HTTP app, and in what form."""

from argparse import Namespace
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Final

import msgspec

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.requests import Http
from triton_vllm_protocol.sampling import FIELDS, asked_for
from triton_vllm_protocol.tasks import (
    CHAT,
    COMPLETIONS,
    EMBEDDINGS,
    MESSAGES,
    POOLING,
    RESPONSES,
    ROUTES,
    TASKS,
)
from triton_vllm_protocol.values import Reader, integer, parse_json, refusal, string
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.checkpoint.sentence_model import SentenceModel
from triton_vllm_server.engine.generation.beam_search import check_beam_search
from triton_vllm_server.engine.generation.embed import widths
from triton_vllm_server.engine.http.media import read_media
from triton_vllm_server.engine.http.scoring import prepare_pairs
from triton_vllm_server.engine.http.tools import (
    check_tools,
    hold_forced_calls_to_their_schemas,
    refuse_unparsed_calls,
)
from triton_vllm_server.engine.offload.work import HEAVY_BYTES
from triton_vllm_server.engine.tasks import tasks_of

MAX_SEQUENCES: Final = 4096
"""Of one request: its prompts, inputs or documents, times its choices."""
_MANY_SEQUENCES: Final = 16
_GENERATING: Final = (COMPLETIONS, CHAT, RESPONSES, MESSAGES)

_ENGINE_INTERNALS: Final = "it reaches into the engine"
_NO_STORE: Final = "responses are not stored, so send the whole conversation"
_REFUSED: Final = {
    "kv_transfer_params": _ENGINE_INTERNALS,
    "ec_transfer_params": _ENGINE_INTERNALS,
    "vllm_xargs": _ENGINE_INTERNALS,
    "prompt_embeds": _ENGINE_INTERNALS,
    "routed_experts_prompt_start": _ENGINE_INTERNALS,
    "media_io_kwargs": "set it in model.json",
    "mm_processor_kwargs": "set it in model.json",
    "suffix": "text can only be added after the prompt",
    "background": _NO_STORE,
    "previous_response_id": _NO_STORE,
    "conversation": _NO_STORE,
}

_INT32: Final = 2**31 - 1
_READERS: Final[dict[str, Reader[Any]]] = {
    **FIELDS,
    "max_completion_tokens": FIELDS["max_tokens"],
    "max_output_tokens": FIELDS["max_tokens"],
    "default_max_tokens": FIELDS["max_tokens"],
    "top_logprobs": FIELDS["logprobs"],
    "truncate_prompt_tokens": integer(-1, _INT32),
    "dimensions": integer(1, _INT32),
    "stream": FIELDS["ignore_eos"],
    "echo": FIELDS["ignore_eos"],
    "request_id": string(1, 256),
    "session_id": string(0, 256),
}
# In chat, `logprobs` is a switch and `top_logprobs` the count.
_CHAT_READERS: Final = {**_READERS, "logprobs": FIELDS["ignore_eos"]}
_SCORING_READERS: Final = {**_READERS, "max_tokens": integer(0, _INT32)}

# Anthropic's form lacks these, but vLLM answers it by a chat request, which has them.
_PASSED_TO_CHAT: Final = frozenset(
    {
        *("seed", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
        *("min_tokens", "ignore_eos", "bad_words", "stop_token_ids", "stop"),
    }
)


@dataclass(frozen=True)
class Plan:
    """A checked body, and what the engine must do beyond what vLLM's app asks of it."""

    body: bytes
    pictures: list[bytes]
    stream: bool  # of generated text, which a journal lets another engine continue
    priority: int
    chat_fields: dict[str, Any]  # for the chat request that an Anthropic message becomes
    is_heavy: bool
    is_open_ended: bool = False  # it names no length
    scoring: bool = False  # the one token that vLLM must generate is no part of the answer
    fill_context: bool = False
    default_max_tokens: int | None = None  # unlike `max_tokens`, it yields to a full context
    keep_best: int | None = None
    width: int | None = None  # the values that are kept of each vector
    amend_reply: Callable[[bytes], bytes] | None = None


def plan_request(
    request: Http,
    limits: Settings,
    args: Namespace,
    llm: Any,
    saved: SentenceModel,
    route_fields: Collection[str],
) -> Plan:
    """Raises `InvalidArgumentError` naming the field. vLLM's app then checks the rest."""
    body, model, width, amend_reply = _read_body(request), llm.model_config, None, None
    check_tools(body, limits)
    media = read_media(body, limits, args)
    text_size = len(request.body) - media.inline_characters
    limits.check_size("the body without its pictures", text_size, "max_prompt_bytes")
    sequences = _count_sequences(request.path, body, limits)
    is_large = text_size > HEAVY_BYTES or sequences > _MANY_SEQUENCES or _gathers_logprobs(body)
    body["model"] = request.reply_model
    if request.path == RESPONSES:
        body["store"] = False
    if request.path in (EMBEDDINGS, POOLING):
        _check_encoding(body)
    if request.path in (EMBEDDINGS, POOLING) and "embed" in tasks_of(model):
        names = body.pop("prompt_name", None), body.pop("input_type", None)
        if (source := saved.prompted(body.get("input"), *names)) is not None:
            body["input"] = source
    if request.path == EMBEDDINGS:
        body["dimensions"], width = widths(body.get("dimensions"), model, saved)
    if ROUTES[request.path] == "rerank":
        amend_reply = prepare_pairs(request.path, body, limits, llm, saved)
    if request.path == MESSAGES and not args.structured_outputs_config.reasoning_parser:
        _drop_thinking_budget(body)
    hold_forced_calls_to_their_schemas(body)
    wishes = _take_length_wishes(request.path, body)
    keep_best = _take_best_of(request.path, body)
    priority = body.pop("priority", None) or 0
    chat_fields = _take_chat_fields(body) if request.path == MESSAGES else {}
    generates = request.path in _GENERATING
    if generates:
        refuse_unparsed_calls(body, args)
        if dropped := asked_for(body).difference(route_fields):
            raise InvalidArgumentError(f"{min(dropped)} is not supported on {request.path}")
        check_beam_search(body, model, honoured=("stream_interval", "skip_special_tokens"))
    stream = generates and bool(body.get("stream"))
    if request.resume and not stream:
        raise InvalidArgumentError("resume needs a body that asks for a stream")
    encoded = msgspec.json.encode(body)
    is_heavy = is_large and not media.must_be_fetched  # vLLM's HTTP client belongs to one loop
    return Plan(
        encoded,
        media.pictures,
        stream,
        priority,
        chat_fields,
        is_heavy,
        keep_best=keep_best,
        width=width,
        amend_reply=amend_reply,
        **wishes,
    )


def _read_body(request: Http) -> dict[str, Any]:
    body = parse_json("the body", request.body)
    if type(body) is not dict:
        raise refusal("the body", "a JSON object", body)
    readers = _CHAT_READERS if request.path == CHAT else _READERS
    if request.path == COMPLETIONS and body.get("echo"):
        readers = _SCORING_READERS
    for name, value in body.items():
        if name in _REFUSED and value:
            raise InvalidArgumentError(f"{name} is not supported: {_REFUSED[name]}")
        if name == "lora_name":
            raise InvalidArgumentError("lora_name is not supported: name the adapter in model")
        if name in readers and value is not None:
            body[name] = readers[name](name, value)
    if body.get("n", 1) is None:
        del body["n"]
    return body


def _gathers_logprobs(body: dict[str, Any]) -> bool:
    """Whether one piece of the reply holds those of many tokens."""
    in_answer = body.get("logprobs") is not None and body["logprobs"] is not False
    in_answer |= bool(body.get("top_logprobs") or body.get("logprob_token_ids"))
    in_prompt = body.get("prompt_logprobs") is not None or (in_answer and body.get("echo"))
    return bool(in_prompt or (in_answer and not body.get("stream")))


def _count_sequences(path: str, body: dict[str, Any], limits: Settings) -> int:
    choices = sequences = 1
    for name in ("n", "best_of"):
        choices = max(choices, body.get(name) or 1)
        limits.check_size(name, choices, "max_n")
    fields = TASKS[task].batches if (task := ROUTES[path]) else ()
    for name in (*fields, "messages") if path == EMBEDDINGS else fields:
        prompts = body.get(name)
        if prompts == []:
            raise InvalidArgumentError(f"{name} must not be empty")
        kinds = (list,) if name == "messages" else (str, list, dict)
        is_batch = type(prompts) is list and type(prompts[0]) in kinds
        if is_batch and (sequences := len(body[name]) * choices) > MAX_SEQUENCES:
            raise InvalidArgumentError(
                f"{name} asks for {sequences} sequences; the limit is {MAX_SEQUENCES} a request"
            )
    return max(sequences, choices)


def _check_encoding(body: dict[str, Any]) -> None:
    # vLLM's binary formats describe their content in a header, and headers are not relayed.
    if body.get("encoding_format") is None:
        body.pop("encoding_format", None)
    elif body["encoding_format"] not in ("float", "base64"):
        raise refusal("encoding_format", "'float' or 'base64'", body["encoding_format"])


def _drop_thinking_budget(body: dict[str, Any]) -> None:
    """Coding agents send one to any model. One that does not think keeps within it."""
    match body.get("thinking"):
        case {"type": "enabled"}:
            del body["thinking"]


def _take_chat_fields(body: dict[str, Any]) -> dict[str, Any]:
    fields = {name: body.pop(name) for name in asked_for(body) & _PASSED_TO_CHAT}
    match body.get("messages"):
        case [*_, {"role": "assistant", "content": content}] if _ends_in_text(content):
            fields |= {"continue_final_message": True, "add_generation_prompt": False}
    return fields


def _ends_in_text(content: Any) -> bool:
    match content:
        case str(text) | [*_, {"type": "text", "text": str(text)}]:
            return bool(text)
    return False


def _take_length_wishes(path: str, body: dict[str, Any]) -> dict[str, Any]:
    default = body.pop("default_max_tokens", None)
    length_fields = ("max_tokens", "max_completion_tokens", "max_output_tokens")
    if any(body.get(name) is not None for name in length_fields):
        return {"scoring": path == COMPLETIONS and body.get("max_tokens") == 0}
    asks_for_all = path == COMPLETIONS and "max_tokens" in body
    if body.get("use_beam_search"):
        # The app runs a beam search itself, a token at a time, so only it can end one.
        if asks_for_all:
            raise InvalidArgumentError("max_tokens must be a number with use_beam_search")
        body["max_tokens"] = default
        return {}
    if path == COMPLETIONS and (asks_for_all or default):
        body["max_tokens"] = body.get("min_tokens") or 1  # the app would read null as 16
        default = None if asks_for_all else default
        return {"is_open_ended": True, "fill_context": True, "default_max_tokens": default}
    return {"is_open_ended": True, "default_max_tokens": default}


def _take_best_of(path: str, body: dict[str, Any]) -> int | None:
    """Ask the app for `best_of` choices, and return how many of them the caller wants."""
    wanted: int = body.get("n", 1)
    candidates = body.pop("best_of", None) or wanted
    if candidates == wanted:
        return None
    if candidates < wanted:
        raise refusal("best_of", f"at least n, which is {wanted}", candidates)
    if path != COMPLETIONS or body.get("stream") or body.get("use_beam_search"):
        raise InvalidArgumentError(
            f"best_of above n works only in {COMPLETIONS}, without stream or use_beam_search"
        )
    if body.get("temperature") == 0 and wanted == 1:
        return None  # greedy candidates are all alike
    body["n"] = candidates
    return wanted

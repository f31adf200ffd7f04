"""The allow-list of sampling fields. One mistyped value can hang vLLM for everyone."""

from collections.abc import Mapping
from typing import Any, Final

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.values import (
    Reader,
    boolean,
    check_json,
    integer,
    json_object,
    list_of,
    number,
    one_of,
    read_fields,
    refusal,
    string,
)

_INT32: Final = 2**31 - 1
_INT64: Final = 2**63 - 1
_MAX_TOKEN_LIST: Final = 1024
_CONSTRAINTS: Final = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")

_token_id = integer(0, _INT32)
_phrase = string(1, 4096)
_grammar = string(1, 1 << 20)
_stop_list = list_of(_phrase, 256)
_bias = number(-1e38, 1e38)


def _stop(name: str, value: Any) -> list[str]:
    return [_phrase(name, value)] if type(value) is str else _stop_list(name, value)


def _logit_bias(name: str, value: Any) -> dict[int, float]:
    biases = json_object(name, value)
    if len(biases) > _MAX_TOKEN_LIST:
        raise refusal(name, f"an object of at most {_MAX_TOKEN_LIST} tokens", value)
    checked = {}
    for key, bias in biases.items():
        token = _token_id(f"each key of {name}", key)
        checked[token] = max(-100.0, min(100.0, _bias(f"{name}[{token}]", bias)))
    return checked


def _schema(name: str, value: Any) -> dict[str, Any]:
    schema = json_object(name, value)
    check_json(name, schema)
    return schema


_STRUCTURED_OUTPUTS: Final[dict[str, Reader[Any]]] = {
    "json": _schema,
    "regex": _grammar,
    "choice": list_of(_phrase, 10_000, shortest=1),
    "grammar": _grammar,
    "json_object": boolean,
    "structural_tag": _grammar,
    "disable_any_whitespace": boolean,
    "disable_additional_properties": boolean,
    "whitespace_pattern": string(0, 4096),
}


def _structured_outputs(name: str, value: Any) -> dict[str, Any]:
    fields = read_fields(name, value, _STRUCTURED_OUTPUTS, prefix=f"{name}.")
    if fields.get("json_object") is False:
        del fields["json_object"]
    if sum(kind in fields for kind in _CONSTRAINTS) != 1:
        raise InvalidArgumentError(f"{name} needs exactly one of {', '.join(_CONSTRAINTS)}")
    return fields


def _repetition_detection(name: str, value: Any) -> dict[str, Any]:
    sizes = dict.fromkeys(("max_pattern_size", "min_pattern_size", "min_count"), integer(0, 1024))
    return read_fields(name, value, sizes, prefix=f"{name}.")


def _truncation(name: str, value: Any) -> int:
    return -1 if value == -1 else integer(1, _INT32)(name, value)  # -1 is as many as fit


FIELDS: Final[Mapping[str, Reader[Any]]] = {
    "n": integer(1, 16_384),
    "best_of": integer(1, 16_384),
    "temperature": number(0, 2),
    "top_p": number(0, 1, above_low=True),
    "top_k": integer(-1, _INT32),
    "min_p": number(0, 1),
    "seed": integer(-_INT64, _INT64 - 16_384),  # choice i runs on seed + i
    "presence_penalty": number(-2, 2),
    "frequency_penalty": number(-2, 2),
    "repetition_penalty": number(0.001, 1000),
    "repetition_detection": _repetition_detection,
    "max_tokens": integer(1, _INT32),
    "min_tokens": integer(0, _INT32),
    "stop": _stop,
    "stop_token_ids": list_of(_token_id, 128),
    "include_stop_str_in_output": boolean,
    "ignore_eos": boolean,
    "logprobs": integer(-1, _INT32),
    "prompt_logprobs": integer(-1, _INT32),
    "logprob_token_ids": list_of(_token_id, 128, shortest=1),
    "logit_bias": _logit_bias,
    "allowed_token_ids": list_of(_token_id, _MAX_TOKEN_LIST, shortest=1),
    "bad_words": list_of(_phrase, 128),
    "structured_outputs": _structured_outputs,
    "thinking_token_budget": integer(-1, _INT32),
    "detokenize": boolean,
    "skip_special_tokens": boolean,
    "spaces_between_special_tokens": boolean,
    "skip_reading_prefix_cache": boolean,
    "stream_interval": integer(1, _INT32),
    "use_beam_search": boolean,
    "length_penalty": number(-10, 10),
    "add_special_tokens": boolean,
    "truncate_prompt_tokens": _truncation,
    "truncation_side": one_of("left", "right"),
    "cache_salt": string(1, 256),
    "priority": integer(-_INT32, _INT32),
    "lora_name": string(0, 256),
}


PROMPT_FIELDS: Final = frozenset(
    {"add_special_tokens", "truncate_prompt_tokens", "truncation_side"}
    | {"cache_salt", "priority", "lora_name"}
)
"""The fields that are not the sampler's, and so apply to any task."""

MODEL_DEFAULTS: Final = frozenset(
    {"temperature", "top_p", "top_k", "min_p"}
    | {"repetition_penalty", "presence_penalty", "frequency_penalty"}
)
"""The fields that come from the model's `generation_config.json`, unless a request sets them."""

_NEUTRAL: Final = {
    **dict.fromkeys(("n", "best_of", "top_p", "repetition_penalty", "length_penalty"), 1),
    **dict.fromkeys(("detokenize", "skip_special_tokens", "spaces_between_special_tokens"), True),
    **dict.fromkeys(("seed", "temperature", "prompt_logprobs", "thinking_token_budget"), None),
}
"""The value at which a field changes nothing, where that is not zero, false or empty."""


def asked_for(fields: Mapping[str, Any]) -> set[str]:
    """The sampling fields that a request must get, or else be refused."""
    return {
        name
        for name, value in fields.items()
        if name in FIELDS and (value not in (None, _NEUTRAL[name]) if name in _NEUTRAL else value)
    }


def check_sampling(raw: Mapping[str, Any], name: str = "sampling_parameters") -> dict[str, Any]:
    """Return the fields with exact types, or raise `InvalidArgumentError` naming the bad one.

    A null field is unset, except `max_tokens`, where null means "until the model stops".
    """
    fields = read_fields(name, dict(raw), FIELDS)
    if "max_tokens" in raw:
        fields.setdefault("max_tokens", None)
    choices = fields.get("n", 1)
    if fields.pop("best_of", choices) != choices:
        raise InvalidArgumentError("best_of must equal n, except in /v1/completions")
    return fields


def for_one_text(fields: dict[str, Any]) -> dict[str, Any]:
    """Check the fields of a reply that holds one text. Any width then means that of a beam."""
    widths = {name: fields.pop(name, 1) for name in ("n", "best_of", "beam_width")}
    widest = max(widths, key=widths.__getitem__)
    if fields.get("use_beam_search") or widths["beam_width"] > 1:
        fields |= {"use_beam_search": True, "n": widths[widest]}
    elif widths[widest] > 1:
        remedy = "since the reply holds one text; use /v1/completions for several"
        raise InvalidArgumentError(f"{widest} above 1 needs use_beam_search, {remedy}")
    return check_sampling(fields, "the body")

"""TensorRT-LLM's simple API: `POST /generate`."""

from collections.abc import Mapping
from typing import Any, Final

import msgspec

from triton_vllm_protocol.answers import Answer
from triton_vllm_protocol.dialects.codec import Codec, read_prompts
from triton_vllm_protocol.dialects.errors import PLAIN_ERRORS
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.events import Delta
from triton_vllm_protocol.requests import Generate
from triton_vllm_protocol.sampling import FIELDS, for_one_text
from triton_vllm_protocol.values import Fields, Reader, boolean, brief, refusal, suggest

DEFAULT_MAX_TOKENS: Final = 16  # as in /v1/completions and in plain Triton requests

_OTHER_NAMES: Final = {
    "streaming": "stream",
    "max_new_tokens": "max_tokens",
    "min_length": "min_tokens",
    "random_seed": "seed",
    "stop_words": "stop",
    "bad": "bad_words",
    "runtime_top_k": "top_k",
    "runtime_top_p": "top_p",
    "len_penalty": "length_penalty",
    "num_beams": "beam_width",
}
"""TensorRT-LLM's names, old and new, for what vLLM can do."""

_READERS: Final[dict[str, Reader[Any]]] = {
    **FIELDS,
    "stream": boolean,
    "beam_width": FIELDS["n"],
    "end_id": lambda name, value: FIELDS["stop_token_ids"](name, [value]),
}
_NOT_OPTIONS: Final = ("model", "prompt", "service_tier")
_NOT_IN_THE_REPLY: Final = ("logprobs", "prompt_logprobs", "logprob_token_ids")


class Generation(Codec):
    errors, summary = PLAIN_ERRORS, "Continue a text"
    example = {"prompt": "one, two, three,", "max_tokens": 16, "streaming": False}
    stream_type, filler = "text/plain; charset=utf-8", b""  # any byte would be text

    def _read(self, body: Fields) -> Generate:
        prompt = body.given.get("prompt")
        if (prompts := body.require("prompt", read_prompts)) != [prompt]:
            raise refusal("prompt", "a string or a list of token ids", prompt)
        options = {name: value for name, value in body.given.items() if name not in _NOT_OPTIONS}
        self.streams, sampling = _read_options(options)
        sampling.setdefault("max_tokens", self.origin.default_max_tokens or DEFAULT_MAX_TOKENS)
        return Generate(prompts, sampling, stream=self.streams)

    def whole(self, answer: Answer) -> bytes:
        return msgspec.json.encode({"text": answer.choices[0].whole().text})

    def _write_delta(self, delta: Delta) -> bytes:
        return b"" if delta.index else delta.text.encode()  # of a beam search, the best beam


def _read_options(body: Mapping[str, Any]) -> tuple[bool, dict[str, Any]]:
    """Whether to stream, and vLLM's sampling fields. No field is ignored."""
    fields: dict[str, Any] = {}
    for given, value in body.items():
        name = _OTHER_NAMES.get(given, given)
        if name not in _READERS:
            hint = suggest(given, [*_READERS, *_OTHER_NAMES, *_NOT_OPTIONS])
            raise InvalidArgumentError(f"/generate has no field {brief(given)}{hint}")
        if value is None and name != "max_tokens":
            continue
        if name in _NOT_IN_THE_REPLY:
            raise InvalidArgumentError(f"{name} has no place in this reply; use /v1/completions")
        value = value if value is None else _READERS[name](given, value)
        if fields.setdefault(name, value) != value:
            raise InvalidArgumentError(f"{name} is given twice, under two names")
    if "end_id" in fields:
        fields["stop_token_ids"] = fields.get("stop_token_ids", []) + fields.pop("end_id")
    return fields.pop("stream", False), for_one_text(fields)

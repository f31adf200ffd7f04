"""TensorRT-LLM's simple API: `POST /generate`."""

from collections.abc import AsyncGenerator, Mapping
from typing import Any, Final

from starlette.responses import Response

from triton_vllm_client import Stream
from triton_vllm_gateway.api import BACKGROUND_TIER, Api
from triton_vllm_gateway.http.errors import HttpRefusal
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.responses import HeldStream, json_response
from triton_vllm_gateway.http.routing import Operation
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.sampling import FIELDS, check_sampling
from triton_vllm_protocol.values import Reader, boolean, brief, refusal, suggest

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
_NOT_IN_THE_REPLY: Final = ("logprobs", "prompt_logprobs", "logprob_token_ids")


class TensorRTApi(Api):
    def operations(self) -> list[Operation]:
        example = {"prompt": "one, two, three,", "max_tokens": 16, "streaming": False}
        return [Operation("POST", "/generate", self._generate, "Continue a text", example)]

    async def _generate(self, request: ApiRequest) -> Response:
        body = request.fields()
        name, prompt = body.pop("model", None), _read_prompt(body.pop("prompt", None))
        request.background |= body.pop("service_tier", None) == BACKGROUND_TIER
        streaming, sampling = _read_options(body)
        sampling.setdefault("max_tokens", self.settings.default_max_tokens or DEFAULT_MAX_TOKENS)
        target = await self.admit(request, name)
        if target.lora is not None and "lora_name" in sampling:
            raise InvalidArgumentError("lora_name cannot be used when model names an adapter")
        if request.key.models and "lora_name" in sampling:
            raise HttpRefusal(403, "this key must name an adapter in model, not in lora_name")
        call = {"sampling": sampling, **target.address, **request.labels}
        if streaming:
            return HeldStream(_texts(self.client.stream(prompt, **call)), "text/plain")
        return json_response({"text": (await self.client.generate(prompt, **call)).text})


async def _texts(stream: Stream) -> AsyncGenerator[bytes, None]:
    async with stream:
        async for chunk in stream:
            if chunk.index == 0:  # of a beam search, the best beam
                yield chunk.text.encode()


def _read_prompt(prompt: Any) -> str | list[int]:
    if type(prompt) is str or (type(prompt) is list and all(type(i) is int for i in prompt)):
        return prompt
    raise refusal("prompt", "a string or a list of token ids", prompt)


def _read_options(body: Mapping[str, Any]) -> tuple[bool, dict[str, Any]]:
    """Whether to stream, and vLLM's sampling fields. No field is ignored."""
    fields: dict[str, Any] = {}
    for given, value in body.items():
        name = _OTHER_NAMES.get(given, given)
        if name not in _READERS:
            hint = suggest(given, [*_READERS, *_OTHER_NAMES, "model", "prompt", "service_tier"])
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
    _settle_width(fields)
    return fields.pop("stream", False), check_sampling(fields, "the body")


def _settle_width(fields: dict[str, Any]) -> None:
    """The reply holds one text, so several sequences make sense only as beams."""
    if fields.get("beam_width", 1) > 1:
        fields["use_beam_search"] = True
    widths = {name: fields.pop(name, 1) for name in ("n", "best_of", "beam_width")}
    widest = max(widths, key=widths.__getitem__)
    if fields.get("use_beam_search"):
        fields["n"] = widths[widest]
    elif widths[widest] > 1:
        raise InvalidArgumentError(
            f"{widest} above 1 needs use_beam_search, since the reply holds one text; "
            "use /v1/completions for several"
        )

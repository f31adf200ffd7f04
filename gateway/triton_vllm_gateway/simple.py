"""TensorRT-LLM's simple API: `POST /generate`."""

from collections.abc import Mapping
from typing import Any, Final

from triton_vllm_client import Client
from triton_vllm_gateway.catalog import Catalog
from triton_vllm_gateway.exchange import Exchange
from triton_vllm_gateway.routes import Route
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


class Simple:
    def __init__(self, client: Client, catalog: Catalog, default_max_tokens: int | None) -> None:
        self._client = client
        self._catalog = catalog
        self._defaults = {"max_tokens": default_max_tokens or DEFAULT_MAX_TOKENS}

    def routes(self) -> list[Route]:
        example = {"prompt": "one, two, three,", "max_tokens": 16, "streaming": False}
        return [Route("POST", "/generate", self._generate, "Continue a text", example)]

    async def _generate(self, exchange: Exchange) -> None:
        body = exchange.json_with_nulls()
        name, prompt = body.pop("model", None), _read_prompt(body.pop("prompt", None))
        streaming, sampling = read_options(body)
        target = await self._catalog.resolve(name)
        if target.lora is not None and "lora_name" in sampling:
            raise InvalidArgumentError("lora_name cannot be used when model names an adapter")
        call = {"sampling": self._defaults | sampling, **target.address, **exchange.labels}
        if not streaming:
            completion = await self._client.generate(prompt, **call)
            return await exchange.reply_json({"text": completion.text})
        async with self._client.stream(prompt, **call) as stream:
            async for chunk in stream:
                if not exchange.started:
                    await exchange.start_stream("text/plain; charset=utf-8")
                if chunk.text and chunk.index == 0:  # of a beam search, the best beam
                    await exchange.write(chunk.text.encode())
        return await exchange.end()


def _read_prompt(prompt: Any) -> str | list[int]:
    if type(prompt) is str or (type(prompt) is list and all(type(i) is int for i in prompt)):
        return prompt
    raise refusal("prompt", "a string or a list of token ids", prompt)


def read_options(body: Mapping[str, Any]) -> tuple[bool, dict[str, Any]]:
    """Whether to stream, and vLLM's sampling fields. No field is ignored."""
    fields: dict[str, Any] = {}
    for given, value in body.items():
        name = _OTHER_NAMES.get(given, given)
        if name not in _READERS:
            hint = suggest(given, [*_READERS, *_OTHER_NAMES, "model", "prompt"])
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

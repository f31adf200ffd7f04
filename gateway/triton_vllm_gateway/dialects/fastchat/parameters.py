"""FastChat's request bodies, and their meaning in vLLM's terms."""

from typing import Any, Final, Literal, TypeVar

import msgspec

from triton_vllm_gateway.dialects.fastchat.errors import BadTypeError
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.sampling import check_sampling
from triton_vllm_protocol.values import integer

_GREEDY_BELOW: Final = 1e-5
_SAME_NAME: Final = (
    *("temperature", "top_p", "top_k", "repetition_penalty"),
    *("presence_penalty", "frequency_penalty"),
)
_new_tokens = integer(0, 2**31 - 1)


class ModelBody(msgspec.Struct):
    model: str | None = None


class PromptBody(ModelBody):
    prompt: str = ""


class EmbeddingBody(ModelBody):
    input: list[str] | str = []
    encoding_format: Literal["float", "base64"] = "float"
    priority: int = 0


class GenerationBody(ModelBody):
    prompt: str = ""
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    max_new_tokens: int | None = None
    stop: list[str] | str = []
    stop_token_ids: list[int] = []
    logprobs: int | None = None
    echo: bool = True
    seed: int | None = None
    priority: int | None = None
    best_of: int = 1
    use_beam_search: bool = False
    images: list[Any] = []

    @property
    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if type(self.stop) is str else self.stop) if stop]

    def sampling(self, default_max_tokens: int) -> dict[str, Any]:
        if self.images:
            raise InvalidArgumentError("images is not supported; use /v1/chat/completions")
        if self.best_of != 1 and not self.use_beam_search:
            raise InvalidArgumentError("best_of needs use_beam_search, where it is the beam width")
        length = default_max_tokens if self.max_new_tokens is None else self.max_new_tokens
        fields: dict[str, Any] = {name: getattr(self, name) for name in _SAME_NAME}
        fields |= {
            "max_tokens": _new_tokens("max_new_tokens", length) or 1,  # vLLM cannot make none
            "stop": self.stops or None,
            "stop_token_ids": self.stop_token_ids or None,
            "logprobs": self.logprobs,
            "prompt_logprobs": self.logprobs if self.echo else None,
            "seed": self.seed,
            "priority": self.priority,
        }
        is_cold = self.temperature is not None and 0 <= self.temperature < _GREEDY_BELOW
        if self.top_p == 0 or is_cold:
            fields |= {"temperature": 0.0, "top_p": self.top_p or None}
        if self.use_beam_search:
            fields = {"n": self.best_of, "use_beam_search": True} | fields
        return check_sampling({name: value for name, value in fields.items() if value is not None})


_Body = TypeVar("_Body", bound=ModelBody)


def read_body(request: ApiRequest, kind: type[_Body]) -> _Body:
    """Unknown fields pass, since FastChat's front ends each add their own."""
    try:
        fields = request.fields() if request.content else {}
        given = {name: value for name, value in fields.items() if value is not None}
        return msgspec.convert(given, kind, strict=False)
    except InvalidArgumentError as error:
        raise BadTypeError(error.message) from None
    except msgspec.ValidationError as error:
        raise BadTypeError(str(error).replace("`$.", "`")) from None

"""FastChat's worker protocol: its bodies, its frames, and its errors, which have status 200."""

from typing import Annotated, Any, Final, Literal, TypeVar

import msgspec
from msgspec import Raw
from msgspec.json import encode

from triton_vllm_protocol import errors
from triton_vllm_protocol.answers import Answer
from triton_vllm_protocol.dialects.codec import Codec, read_prompts
from triton_vllm_protocol.dialects.errors import ErrorFormat, HttpRefusal
from triton_vllm_protocol.dialects.logprobs import LogprobForm
from triton_vllm_protocol.errors import InvalidArgumentError, Reason, TritonVLLMError
from triton_vllm_protocol.events import Delta
from triton_vllm_protocol.requests import Embed, Generate, Tokenize
from triton_vllm_protocol.sampling import for_one_text
from triton_vllm_protocol.values import Fields, integer

DEFAULT_MAX_NEW_TOKENS: Final = 256
_GREEDY_BELOW: Final = 1e-5
_SAME_NAME: Final = (
    *("temperature", "top_p", "top_k", "repetition_penalty"),
    *("presence_penalty", "frequency_penalty", "logprobs", "seed", "priority", "best_of"),
)
_new_tokens = integer(0, 2**31 - 1)


BAD_TYPE: Final = 40001
CONTEXT_OVERFLOW: Final = 40303
INTERNAL: Final = 50001

_CODES: Final = {
    errors.NotFoundError.code: 40301,
    errors.InvalidArgumentError.code: 40302,
    errors.ResourceExhaustedError.code: 42903,
}
_REFUSALS: Final = {401: 40101, 403: 40103, 429: 42901}


class BadTypeError(InvalidArgumentError):
    pass


def _code_of(error: TritonVLLMError) -> int:
    if isinstance(error, HttpRefusal):
        return _REFUSALS.get(error.status, BAD_TYPE)
    if isinstance(error, BadTypeError):
        return BAD_TYPE
    if error.reason == Reason.CONTEXT_LENGTH:
        return CONTEXT_OVERFLOW
    return _CODES.get(error.code, INTERNAL)


def _fields(error: TritonVLLMError) -> dict[str, Any]:
    return {"text": error.message, "error_code": _code_of(error)}


def _status(error: TritonVLLMError) -> int:
    return error.status if isinstance(error, HttpRefusal) else 200


WHOLE_ERRORS: Final = ErrorFormat(_fields, status=_status)
FRAMED_ERRORS: Final = ErrorFormat(_fields, lambda e: encode(_fields(e)) + b"\0", _status, b"\0")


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
    best_of: Annotated[int, msgspec.Meta(ge=1)] = 1
    use_beam_search: bool = False
    images: list[Any] = []

    @property
    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if type(self.stop) is str else self.stop) if stop]

    def sampling(self, default_max_tokens: int) -> dict[str, Any]:
        if self.images:
            raise InvalidArgumentError("images is not supported; use /v1/chat/completions")
        length = default_max_tokens if self.max_new_tokens is None else self.max_new_tokens
        fields: dict[str, Any] = {name: getattr(self, name) for name in _SAME_NAME}
        fields |= {
            "max_tokens": _new_tokens("max_new_tokens", length) or 1,  # vLLM cannot make none
            "stop": self.stops or None,
            "stop_token_ids": self.stop_token_ids or None,
            "prompt_logprobs": self.logprobs if self.echo else None,
            "use_beam_search": self.use_beam_search or None,
        }
        is_cold = self.temperature is not None and 0 <= self.temperature < _GREEDY_BELOW
        if self.top_p == 0 or is_cold:
            fields |= {"temperature": 0.0, "top_p": self.top_p or None}
        return for_one_text({name: value for name, value in fields.items() if value is not None})


_Body = TypeVar("_Body", bound=ModelBody)


def read_body(body: Fields, kind: type[_Body]) -> _Body:
    """Unknown fields pass, since FastChat's front ends each add their own."""
    try:
        given = {name: value for name, value in body.given.items() if value is not None}
        return msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        raise BadTypeError(str(error).replace("`$.", "`")) from None


class Frames(Codec):
    """Each frame has everything that the generation has produced so far."""

    errors, summary = WHOLE_ERRORS, "The last frame alone"
    example = {"model": "vllm_model", "prompt": "one, two,", "max_new_tokens": 16, "echo": False}
    stream_type, filler = "application/octet-stream", b" "  # JSON allows it before the next frame
    interval = 1  # the least tokens between two frames

    def _read(self, body: Fields) -> Generate:
        self.body, self._due = read_body(body, GenerationBody), 0
        self.streams = self.origin.path.endswith("stream")
        sampling = self.body.sampling(self.origin.default_max_tokens or DEFAULT_MAX_NEW_TOKENS)
        echo = "prompt_logprobs" in sampling
        return Generate([self.body.prompt], sampling, stream=self.streams, echo=echo)

    def whole(self, answer: Answer) -> bytes:
        body, prompt, choice = self.body, answer.prompts[0], answer.choices[0].whole()
        if body.max_new_tokens == 0:
            choice = Delta(0, 0, "", [], "length")
        reason, counts = choice.finish_reason, (prompt.prompt_tokens, len(choice.token_ids))
        names = ("prompt_tokens", "completion_tokens", "total_tokens")
        frame = {
            "text": (body.prompt if body.echo else "") + choice.text,
            "error_code": 0,
            "usage": dict(zip(names, (*counts, sum(counts)), strict=True)),
            "finish_reason": reason and ("length" if reason == "length" else "stop"),
        }
        if body.logprobs is not None:
            frame["logprobs"] = LogprobForm(None).of_text(choice, prompt if body.echo else None)
        return encode(frame)

    def _write_delta(self, delta: Delta) -> bytes:
        if self.answer.completion_tokens < self._due or delta.finish_reason or delta.index:
            return b""
        self._due = self.answer.completion_tokens + self.interval
        return self.end()

    def end(self) -> bytes:
        return self.whole(self.answer) + b"\0"


class FastChatEmbeddings(Codec):
    task, errors = "embed", WHOLE_ERRORS
    summary, example = "Embed texts", {"model": "embedder", "input": ["a cat"]}

    def _read(self, body: Fields) -> Embed:
        self._body = given = read_body(body, EmbeddingBody)
        return Embed(read_prompts("input", given.input), {"priority": given.priority})

    def whole(self, answer: Answer) -> bytes:
        is_packed = self._body.encoding_format == "base64"  # which is how bytes are written
        vectors = [vector for _, vector in sorted(answer.vectors.items())]
        written = [Raw(encode(each.data if is_packed else each.values)) for each in vectors]
        return encode({"embedding": written, "token_num": answer.prompt_tokens})


class TokenCount(Codec):
    task, errors, summary = None, WHOLE_ERRORS, "A prompt's length"
    example = {"model": "vllm_model", "prompt": "one, two, three,"}

    def _read(self, body: Fields) -> Tokenize:
        return Tokenize([read_body(body, PromptBody).prompt])

    def whole(self, answer: Answer) -> bytes:
        return encode({"count": len(answer.token_ids), "error_code": 0})

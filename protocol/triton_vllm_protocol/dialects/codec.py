"""What all codecs have in common."""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, ClassVar, Final, NamedTuple

from triton_vllm_protocol.answers import Answer
from triton_vllm_protocol.dialects.errors import OPENAI_ERRORS, ErrorFormat
from triton_vllm_protocol.events import Delta, Output, Started
from triton_vllm_protocol.requests import Generate, Prompt, Request
from triton_vllm_protocol.sampling import FIELDS, asked_for
from triton_vllm_protocol.values import Fields, fault_in, refusal

JSON: Final = "application/json"
EVENT_STREAM: Final = "text/event-stream; charset=utf-8"
DONE: Final = b"data: [DONE]\n\n"

_IN_THE_ENGINE: Final = "it reaches into the engine"
_REFUSED: Final = {
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params", "vllm_xargs"), _IN_THE_ENGINE),
    **dict.fromkeys(("prompt_embeds", "routed_experts_prompt_start"), _IN_THE_ENGINE),
    **dict.fromkeys(("media_io_kwargs", "mm_processor_kwargs"), "set it in model.json"),
    **dict.fromkeys(
        ("background", "conversation", "previous_response_id"), "send the whole conversation"
    ),
    "suffix": "text can only be added after the prompt",
    "lora_name": "name the adapter in model",
}


class Origin(NamedTuple):
    """What is known of an HTTP request beside its body."""

    path: str
    id: str
    model: str  # as the reply names it
    default_max_tokens: int | None = None
    file: bytes = b""  # of a form


class Codec(ABC):
    """Reads one body, and writes its reply: by `whole`, or if it `streams`, by `take` and `end`."""

    task: ClassVar[str | None] = "generate"  # that its model must have
    errors: ClassVar[ErrorFormat] = OPENAI_ERRORS
    summary: ClassVar[str]
    example: ClassVar[dict[str, Any] | None]
    streams_unasked: ClassVar[bool] = False

    streams = False
    stream_type = EVENT_STREAM
    whole_type = JSON
    filler = b": keep-alive\n\n"  # breaks a stream's silence, so that proxies keep it open

    def __init__(self, body: Fields, origin: Origin) -> None:
        """Raises `InvalidArgumentError`, naming the field. The server checks the rest."""
        self.origin = origin
        self.created = int(time.time())
        self.answer = Answer()  # of a stream, what has been written
        self.request = self._read(body)

    @staticmethod
    def model_in(body: Fields) -> object:
        """The name of the model that a body asks for, unchecked."""
        return body.given.get("model")

    @abstractmethod
    def _read(self, body: Fields) -> Request: ...

    @abstractmethod
    def whole(self, answer: Answer) -> bytes: ...

    def take(self, event: Output) -> bytes:
        self.answer.add(event)
        if type(event) is Delta:
            return self._write_delta(event)
        return self._write_start(event) if type(event) is Started else b""

    def end(self) -> bytes:
        return b""

    def _write_start(self, started: Started) -> bytes:
        return b""

    def _write_delta(self, delta: Delta) -> bytes:
        return b""

    def _sampling(self, body: Fields, taken: Collection[str], own: Collection[str] = ()) -> Any:
        """Those sampling fields that the route has `taken`. It reads its `own` itself."""
        for name in body.given.keys() & _REFUSED:
            if body.given[name] and name not in own:
                raise fault_in(name, f"is not supported: {_REFUSED[name]}")
        names = (body.given.keys() & FIELDS.keys()).difference(own, _REFUSED)
        given = {name: body.read(name, FIELDS[name]) for name in names}
        if unfit := asked_for(given).difference(taken):
            raise fault_in(min(unfit), f"is not supported on {self.origin.path}")
        return {name: value for name, value in given.items() if value is not None and name in taken}

    def _generate(self, body: Fields, prompts: list[Prompt], sampling: dict[str, Any]) -> Generate:
        """As OpenAI's and Anthropic's routes do."""
        self.streams = body.flag("stream")
        return Generate(
            prompts,
            {"max_tokens": None} | sampling,
            stream=self.streams,
            must_fit=True,
            default_max_tokens=self.origin.default_max_tokens,
            coalesce=True,
        )


def read_prompts(name: str, value: Any) -> list[Prompt]:
    """A text or its token ids, or a list of several."""
    if value == []:
        raise fault_in(name, "must not be empty")
    is_many = type(value) is list and type(value[0]) is not int
    prompts: list[Prompt] = value if is_many else [value]
    for prompt in prompts:
        if not (type(prompt) is str or (type(prompt) is list and set(map(type, prompt)) <= {int})):
            raise refusal(name, "a text, a list of token ids, or a list of either", value)
    return prompts

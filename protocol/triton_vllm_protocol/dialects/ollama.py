"""Ollama's chats, completions and embeddings."""

import contextlib
import time
from abc import abstractmethod
from datetime import UTC, datetime
from typing import Any, Final

from msgspec.json import encode
from msgspec.structs import replace

from triton_vllm_protocol.answers import Answer
from triton_vllm_protocol.chats import offer_tools
from triton_vllm_protocol.dialects import ollama_input
from triton_vllm_protocol.dialects.codec import Codec, Origin, read_prompts
from triton_vllm_protocol.dialects.errors import OLLAMA_ERRORS
from triton_vllm_protocol.dialects.logprobs import LogprobForm
from triton_vllm_protocol.dialects.openai import CHAT_EXAMPLE
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.events import Delta
from triton_vllm_protocol.requests import Chat, Embed, Generate, Prompt, Request, Tokenize
from triton_vllm_protocol.sampling import FIELDS
from triton_vllm_protocol.values import Fields, fault_in, integer, json_object, text

_REFUSED: Final = {
    "suffix": "text can only be added after the prompt",
    "template": "send raw, or set model.json's chat_template",
    "context": "send the conversation to /api/chat",
    **dict.fromkeys(("width", "height", "steps"), "models make no pictures here"),
}


def without_tag(name: object) -> object:
    """Its programs add this tag to a name that has none."""
    return name.removesuffix(":latest") if isinstance(name, str) else name


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


class _Ollama(Codec):
    errors = OLLAMA_ERRORS

    def __init__(self, body: Fields, origin: Origin) -> None:
        self._began = time.monotonic_ns()
        super().__init__(body, origin)

    @staticmethod
    def model_in(body: Fields) -> object:
        return without_tag(body.given.get("model"))

    def _totals(self, answer: Answer) -> dict[str, Any]:
        spent = {"total_duration": time.monotonic_ns() - self._began, "load_duration": 0}
        return spent | {"prompt_eval_count": answer.prompt_tokens}


class _Generation(_Ollama):
    streams_unasked = True
    stream_type = "application/x-ndjson"
    filler = b" "  # its clients fail on an empty line

    @abstractmethod
    def _prompt(self, body: Fields) -> Prompt | None: ...

    @abstractmethod
    def _said(self, delta: Delta) -> dict[str, Any]: ...

    def _read(self, body: Fields) -> Request:
        for name in filter(body.given.get, _REFUSED):
            raise fault_in(name, f"is not supported: {_REFUSED[name]}")
        sampling, self._first_token, self._form = ollama_input.read_options(body), 0, None
        if (prompt := self._prompt(body)) is None:  # which asks only to load the model
            if body.given.get("keep_alive") in (0, "0", "0s", "0m"):
                raise fault_in("keep_alive", "cannot unload a model: its idle_timeout does that")
            return Tokenize([" "])
        if isinstance(prompt, Chat):
            ollama_input.read_thinking(prompt, body)
        ollama_input.constrain_to_format(sampling, body.given.get("format"))
        if body.flag("logprobs"):
            sampling["logprobs"] = body.read("top_logprobs", integer(0, 20)) or 0
            self._form = LogprobForm(sampling["logprobs"], False)
        self.streams = body.flag("stream", self.streams_unasked)
        most = self.origin.default_max_tokens
        return Generate(
            [prompt], sampling, stream=self.streams, default_max_tokens=most, coalesce=True
        )

    def whole(self, answer: Answer) -> bytes:
        if isinstance(self.request, Tokenize):
            return self._line(Delta(0, 0, "", []), done=True, done_reason="load")
        delta = answer.choices[0].whole()
        return self._line(delta, **self._ending(answer, delta))

    def _write_delta(self, delta: Delta) -> bytes:
        """A call is sent whole, so it waits for the end."""
        self._first_token = self._first_token or time.monotonic_ns()
        is_shown = delta.text or delta.reasoning or delta.logprobs
        return self._line(replace(delta, calls=None) if delta.calls else delta) if is_shown else b""

    def end(self) -> bytes:
        whole, nothing = self.answer.choices[0].whole(), Delta(0, 0, "", [])
        calls = self._line(replace(nothing, calls=whole.calls)) if whole.calls else b""
        return calls + self._line(nothing, **self._ending(self.answer, whole))

    def _line(self, delta: Delta, **ending: Any) -> bytes:
        fields: dict[str, Any] = {"model": self.origin.model, "created_at": timestamp(time.time())}
        fields |= self._said(delta)
        scores = {"logprobs": self._form.of_chat(delta)} if self._form and delta.logprobs else {}
        return encode(fields | scores | {"done": False} | ending) + b"\n"

    def _ending(self, answer: Answer, whole: Delta) -> dict[str, Any]:
        ending: dict[str, Any] = {
            "done": True,
            "done_reason": "length" if whole.finish_reason == "length" else "stop",
        }
        ending |= self._totals(answer) | {"eval_count": answer.completion_tokens}
        reading = self._first_token and self._first_token - self._began  # only a stream shows it
        return ending | {
            "prompt_eval_duration": reading,
            "eval_duration": ending["total_duration"] - reading,
        }


class Chats(_Generation):
    summary = "Answer a chat"
    example = {k: v for k, v in CHAT_EXAMPLE.items() if k != "max_tokens"} | {"stream": False}

    def _prompt(self, body: Fields) -> Chat | None:
        chat = Chat(ollama_input.read_messages(body), parse=True)
        offer_tools(chat, body)
        match chat.messages:
            case []:
                return None
            case [*_, {"role": "assistant", "content": str(begun)}] if begun:
                chat.continue_final_message, chat.add_generation_prompt = True, False
        return chat

    def _said(self, delta: Delta) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": delta.text}
        message |= {"thinking": delta.reasoning} if delta.reasoning else {}
        for call in delta.calls or ():
            with contextlib.suppress(InvalidArgumentError):  # it was cut off, as `done_reason` says
                arguments = json_object("arguments", call.arguments or {})
                function = {"index": call.index, "name": call.name, "arguments": arguments}
                message.setdefault("tool_calls", []).append({"id": call.id, "function": function})
        return {"message": message}


class Completions(_Generation):
    summary, example = (
        "Answer a prompt",
        {"model": "vllm_model", "prompt": "Hello", "stream": False},
    )

    def _prompt(self, body: Fields) -> Prompt | None:
        if not (content := ollama_input.content_of(body, "prompt")):
            return None
        if not body.flag("raw"):
            system = (
                [{"role": "system", "content": told}] if (told := body.read("system", text)) else []
            )
            return Chat([*system, {"role": "user", "content": content}], parse=True)
        for name in filter(body.given.get, ("system", "images")):
            raise fault_in(name, "cannot be used with raw")
        return str(content)

    def _said(self, delta: Delta) -> dict[str, Any]:
        return {"response": delta.text} | ({"thinking": delta.reasoning} if delta.reasoning else {})


class Embeddings(_Ollama):
    """`/api/embeddings` is the older route, for one `prompt`."""

    task = "embed"
    summary, example = "Embed texts", {"model": "embedder", "input": ["a cat", "a dog"]}

    def _read(self, body: Fields) -> Embed:
        ollama_input.read_options(body)
        self._is_single = self.origin.path.endswith("embeddings") and "input" not in body.given
        return Embed(
            [body.require("prompt", text)]
            if self._is_single
            else body.require("input", read_prompts),
            {"truncate_prompt_tokens": -1} if body.flag("truncate", True) else {},
            use_activation=True,
            dimensions=body.read("dimensions", FIELDS["max_tokens"]),
        )

    def whole(self, answer: Answer) -> bytes:
        vectors = [vector.values for _, vector in sorted(answer.vectors.items())]
        if self._is_single:
            return encode({"embedding": vectors[0]})
        return encode({"model": self.origin.model, "embeddings": vectors} | self._totals(answer))

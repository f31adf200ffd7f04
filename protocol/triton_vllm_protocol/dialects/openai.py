"""OpenAI's completions and chat completions, with vLLM's further fields."""

from collections import Counter
from typing import Any, ClassVar, Final

from msgspec.json import encode
from msgspec.structs import replace

from triton_vllm_protocol.answers import Answer
from triton_vllm_protocol.chats import constrain, offer_tools
from triton_vllm_protocol.dialects.codec import DONE, Codec, read_prompts
from triton_vllm_protocol.dialects.logprobs import LogprobForm, of_prompt
from triton_vllm_protocol.events import CallPiece, Delta, Started
from triton_vllm_protocol.requests import Chat, Generate, Prompt
from triton_vllm_protocol.sampling import FIELDS
from triton_vllm_protocol.values import (
    Fields,
    fault_in,
    json_object,
    objects,
    one_of,
    refusal,
    text,
)

COMPLETION_TOKENS: Final = 16  # OpenAI's default
CHAT_EXAMPLE: Final = {
    "model": "vllm_model",
    "messages": [{"role": "user", "content": "Hello"}],
    "max_tokens": 16,
    "stream": False,
}
read_effort: Final = one_of("none", "minimal", "low", "medium", "high", "xhigh", "max")
_TAKEN: Final = FIELDS.keys() - {"detokenize"}


def read_chat(body: Fields, *, add_generation_prompt: bool = True) -> Chat:
    chat = Chat(
        [each.given for each in body.require("messages", objects)],
        continue_final_message=(continues := body.flag("continue_final_message")),
        add_generation_prompt=body.flag(
            "add_generation_prompt", add_generation_prompt and not continues
        ),
        parallel_tool_calls=body.flag("parallel_tool_calls", True),
        reasoning_effort=body.read("reasoning_effort", read_effort),
        include_reasoning=body.flag("include_reasoning", True),
        chat_template=body.read("chat_template", text),
        chat_template_kwargs=body.read("chat_template_kwargs", json_object) or {},
    )
    if documents := body.read("documents", objects):
        chat.chat_template_kwargs["documents"] = [each.given for each in documents]
    offer_tools(chat, body)
    return chat


class _Choices(Codec):
    """Both routes answer with a list of choices."""

    prefix: ClassVar[str]
    kinds: ClassVar[tuple[str, str]]  # the `object` of a whole reply, and of a chunk

    def _finish_reading(self, body: Fields, prompts: list[Prompt], sampling: Any) -> Generate:
        constrain(sampling, "response_format", body.given.get("response_format"))
        request, options = self._generate(body, prompts, sampling), body.inner("stream_options")
        if options.given and not self.streams:
            raise fault_in("stream_options", "needs stream")
        self._ends_with_usage = options.flag("include_usage")
        self._counts_along = self._ends_with_usage and options.flag("continuous_usage_stats")
        request.echo = self._shows_ids = body.flag("return_token_ids")
        self._shows_scores = "prompt_logprobs" in sampling
        if self.streams and sampling.get("prompt_logprobs"):
            raise fault_in("prompt_logprobs", "cannot be used with stream")
        self._form = None
        if "logprobs" in sampling:
            is_listed = sampling["logprobs"] < 0 or "logprob_token_ids" in sampling
            as_ids = body.flag("return_tokens_as_token_ids")
            self._form = LogprobForm(None if is_listed else sampling["logprobs"], as_ids)
        if "logprob_token_ids" in sampling and request.sampling.pop("logprobs", None) is None:
            raise fault_in("logprob_token_ids", "needs logprobs")
        self._width = sampling.get("n", 1)
        head = {"id": f"{self.prefix}-{self.origin.id}", "object": self.kinds[self.streams]}
        self._head = encode(head | {"created": self.created, "model": self.origin.model})[:-1]
        return request

    def _object(self, choices: list[bytes], **more: Any) -> bytes:
        """Fields that are None are left out. Only `join` copies a large reply without the GIL."""
        rest = encode({name: value for name, value in more.items() if value is not None})
        listed = [part for choice in choices for part in (b",", choice)][1:]
        ending = b"]}" if rest == b"{}" else b"]," + rest[1:]
        return b"".join([self._head, b',"choices":[', *listed, ending])

    def _chunk(self, choice: dict[str, Any], **more: Any) -> bytes:
        if not (more or self._counts_along):  # once a token
            return b'data: %b,"choices":[%b]}\n\n' % (self._head, encode(choice))
        if self._counts_along:
            prompt = self.answer.prompts[(index := choice["index"]) // self._width]
            made = len(self.answer.choices[index].token_ids)
            more["usage"] = _usage(prompt.prompt_tokens, made, prompt.cached_tokens, 0)
        return b"data: %b\n\n" % self._object([encode(choice)], **more)

    def _ending(self, choice: dict[str, Any], delta: Delta) -> dict[str, Any]:
        reason = choice["finish_reason"] = delta.finish_reason
        if reason:
            choice["finish_reason"] = "stop" if reason == "unknown" else reason
            choice["stop_reason"] = delta.stop_reason
        if self._shows_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _total(self, answer: Answer) -> dict[str, Any] | None:
        """None from a pipeline that reports no counts."""
        counts = (answer.prompt_tokens, answer.completion_tokens)
        details = (answer.cached_tokens, answer.reasoning_tokens)
        return _usage(*counts, *details) if any(counts) else None

    def end(self) -> bytes:
        usage = self._ends_with_usage and self._total(self.answer)
        return b"data: %b\n\n%b" % (self._object([], usage=usage), DONE) if usage else DONE


def _usage(prompt: int, completion: int, cached: int, reasoning: int) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }


class Completions(_Choices):
    prefix, kinds = "cmpl", ("text_completion", "text_completion")
    summary = "Continue a text"
    example = {"model": "vllm_model", "prompt": "one, two,", "max_tokens": 16, "stream": False}

    def _read(self, body: Fields) -> Generate:
        self._echoes = body.flag("echo")
        self._only_scores = self._echoes and body.given.get("max_tokens") in (0, "0")
        sampling = self._sampling(body, _TAKEN, ("max_tokens",) * self._only_scores)
        if self._only_scores:
            sampling["max_tokens"] = 1  # vLLM cannot make none
        elif "max_tokens" not in body.given and not self.origin.default_max_tokens:
            sampling["max_tokens"] = COMPLETION_TOKENS
        request = self._finish_reading(body, body.require("prompt", read_prompts), sampling)
        request.echo |= self._echoes
        if "max_tokens" in body.given:  # null asks for the rest of the context
            request.default_max_tokens = None
        if self._echoes and self._form:
            request.sampling.setdefault("prompt_logprobs", sampling["logprobs"])
            self._shows_scores = True
        self._ask_for_candidates(request.sampling)
        self._offsets = Counter[int]()  # of the choices that have begun
        return request

    def _ask_for_candidates(self, sampling: dict[str, Any]) -> None:
        self._kept = self._width
        if (candidates := sampling.pop("best_of", self._kept)) < self._kept:
            raise refusal("best_of", f"at least n, which is {self._kept}", candidates)
        if candidates > self._kept and (self.streams or sampling.get("use_beam_search")):
            raise fault_in("best_of", "above n cannot be used with stream or use_beam_search")
        if candidates > self._kept and sampling.get("temperature") != 0:  # or they are all alike
            sampling["n"] = self._width = candidates
            if not self._form:
                sampling["logprobs"] = 0  # or the engine does not add them up

    def whole(self, answer: Answer) -> bytes:
        made, choices = answer.whole_choices(), list[bytes]()
        for index, prompt in sorted(answer.prompts.items()):
            own = made[index * self._width : (index + 1) * self._width]
            if self._kept < self._width:
                own.sort(key=lambda each: -(each.cumulative_logprob or 0) / len(each.token_ids))
            scores = {"prompt_logprobs": of_prompt(prompt)} if self._shows_scores else {}
            for delta in own[: self._kept]:
                choice = self._choice(replace(delta, index=len(choices)), prompt)
                choices.append(encode(choice | scores))
        return self._object(choices, usage=self._total(answer))

    def _write_delta(self, delta: Delta) -> bytes:
        is_first = delta.index not in self._offsets
        prompt = self.answer.prompts[delta.index // self._width] if is_first else None
        return self._chunk(self._choice(delta, prompt))

    def _choice(self, delta: Delta, prompt: Started | None) -> dict[str, Any]:
        """`prompt` is given with a choice's first delta."""
        if self._only_scores:
            delta = Delta(0, delta.index, "", [], "length")
        choice: dict[str, Any] = {"index": delta.index, "text": delta.text, "logprobs": None}
        if prompt:
            self._offsets[delta.index] = 0
            if self._shows_ids:
                choice["prompt_token_ids"] = prompt.token_ids
            elif self._echoes:
                choice["text"] = prompt.text + delta.text
        if self._form:
            echoed, offset = prompt if self._echoes else None, self._offsets[delta.index]
            choice["logprobs"] = logprobs = self._form.of_text(delta, echoed, offset)
            self._offsets[delta.index] += sum(map(len, logprobs["tokens"]))
        return self._ending(choice, delta)

    def _total(self, answer: Answer) -> dict[str, Any] | None:
        if self._only_scores:
            return _usage(answer.prompt_tokens, 0, answer.cached_tokens, 0)
        return super()._total(answer)


class ChatCompletions(_Choices):
    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    summary, example = "Answer a chat", CHAT_EXAMPLE

    def _read(self, body: Fields) -> Generate:
        chat, sampling = read_chat(body), self._sampling(body, _TAKEN, own=("logprobs",))
        chat.parse = True
        if length := body.read("max_completion_tokens", FIELDS["max_tokens"]):
            sampling["max_tokens"] = length
        alternatives = body.read("top_logprobs", FIELDS["logprobs"]) or 0
        if body.flag("logprobs"):
            sampling["logprobs"] = alternatives
        elif alternatives:
            raise fault_in("top_logprobs", "needs logprobs")
        match chat.messages:
            case [*_, {"role": "assistant", "content": str(said)}] if body.flag("echo"):
                self._echo = said
            case _:
                self._echo = ""
        request = self._finish_reading(body, [chat], sampling)
        self._shows_text = body.flag("return_prompt_text")
        request.echo |= self._shows_text
        return request

    def whole(self, answer: Answer) -> bytes:
        choices = []
        for delta in answer.whole_choices():
            content = self._echo + delta.text or (None if delta.calls or delta.reasoning else "")
            message = {"role": "assistant", "content": content, "refusal": None}
            choices.append(encode(self._choice(delta, "message", message)))
        prompt = answer.prompts[0]
        scores = of_prompt(prompt) if self._shows_scores else None
        shown = self._shown_of(prompt)
        return self._object(choices, usage=self._total(answer), prompt_logprobs=scores, **shown)

    def _write_start(self, started: Started) -> bytes:
        opening = {"delta": {"role": "assistant", "content": self._echo}}
        opening |= {"logprobs": None, "finish_reason": None}  # type: ignore[dict-item]
        shown = self._shown_of(started)
        return b"".join(self._chunk({"index": i} | opening, **shown) for i in range(self._width))

    def _write_delta(self, delta: Delta) -> bytes:
        if delta.text:
            return self._chunk(self._choice(delta, "delta", {"content": delta.text}))
        is_shown = delta.reasoning or delta.calls or delta.finish_reason or self._shows_ids
        return self._chunk(self._choice(delta, "delta", {})) if is_shown or self._form else b""

    def _choice(self, delta: Delta, name: str, said: dict[str, Any]) -> dict[str, Any]:
        if delta.reasoning:
            said["reasoning"] = delta.reasoning
        if delta.calls:
            said["tool_calls"] = list(map(self._call, delta.calls))
        logprobs = self._form and delta.logprobs and {"content": self._form.of_chat(delta)}
        return self._ending({"index": delta.index, name: said, "logprobs": logprobs or None}, delta)

    def _call(self, piece: CallPiece) -> dict[str, Any]:
        call: dict[str, Any] = {"index": piece.index} if self.streams else {}
        if not piece.id:
            return call | {"function": {"arguments": piece.arguments}}
        function = {"name": piece.name, "arguments": piece.arguments}
        return call | {"id": piece.id, "type": "function", "function": function}

    def _shown_of(self, prompt: Started) -> dict[str, Any]:
        shown: dict[str, Any] = {"prompt_token_ids": prompt.token_ids} if self._shows_ids else {}
        return shown | {"prompt_text": prompt.text} if self._shows_text else shown

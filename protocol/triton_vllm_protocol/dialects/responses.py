"""OpenAI's Responses API. It has no memory: the gateway puts stored turns into the body."""

import itertools
import secrets
from collections import defaultdict
from contextlib import suppress
from typing import Any, Final

from msgspec import Raw
from msgspec.json import encode

from triton_vllm_protocol.answers import Answer
from triton_vllm_protocol.chats import constrain
from triton_vllm_protocol.dialects.blocks import ONE_CHOICE_FIELDS, Block, BlockCodec
from triton_vllm_protocol.dialects.codec import Codec
from triton_vllm_protocol.dialects.errors import RESPONSES_ERRORS, named_event
from triton_vllm_protocol.dialects.logprobs import LogprobForm
from triton_vllm_protocol.dialects.response_input import ResponseInput
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.events import Delta, Started
from triton_vllm_protocol.requests import Generate, Tokenize
from triton_vllm_protocol.sampling import FIELDS
from triton_vllm_protocol.values import Fields, fault_in, list_of, one_of, parse_json, text

_EXAMPLE: Final = {"model": "vllm_model", "input": "Hello", "max_output_tokens": 16}
_ECHOED: Final = ("instructions", "metadata", "max_tool_calls", "reasoning", "text", "user")
_KINDS: Final = {  # each item's id prefix, the name of its events, and the field of their last
    "text": ("msg", "output_text", "text"),
    "reasoning": ("rs", "reasoning_text", "text"),
    "call": ("fc", "function_call_arguments", "arguments"),
    "custom": ("ctc", "custom_tool_call_input", "input"),
}


class Responses(BlockCodec):
    errors, summary, example = RESPONSES_ERRORS, "Answer, going on from a response", _EXAMPLE

    def _read(self, body: Fields) -> Generate:
        self._blocks, self._numbers, self._input = [], itertools.count(), ResponseInput(body)
        self._logprobs = defaultdict[int, list[Raw]](list)  # by block
        sampling, chat = self._sampling(body, ONE_CHOICE_FIELDS - {"max_tokens"}), self._input.chat
        if body.given.get("prompt"):
            raise fault_in("prompt", "is not supported: send input and instructions")
        sampling["max_tokens"] = body.read("max_output_tokens", FIELDS["max_tokens"])
        constrain(sampling, "text.format", body.inner("text").given.get("format"))
        if (truncation := body.read("truncation", one_of("auto", "disabled"))) == "auto":
            sampling["truncate_prompt_tokens"] = -1
        if "message.output_text.logprobs" in (body.read("include", list_of(text, 64)) or ()):
            sampling["logprobs"] = body.read("top_logprobs", FIELDS["min_tokens"]) or 0
        self.fields: dict[str, Any] = {
            "id": f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "created_at": self.created,
            "model": self.origin.model,
            **{name: body.given.get(name) for name in _ECHOED},
            "tools": body.given.get("tools") or [],
            "tool_choice": body.given.get("tool_choice") or ("auto" if chat.tools else "none"),
            "parallel_tool_calls": chat.parallel_tool_calls,
            "service_tier": body.given.get("service_tier") or "auto",
            "top_logprobs": sampling.get("logprobs"),
            "truncation": truncation or "disabled",
            "background": False,
            "previous_response_id": None,
            "store": False,
        }
        """What the response says of its request. The gateway fills in the last two."""
        return self._generate(body, [chat], sampling)

    def whole(self, answer: Answer) -> bytes:
        if answer is not self.answer:
            self._take_whole(answer)
        return encode(self._response(has_ended=True))

    def _write_start(self, started: Started) -> bytes:
        response = Raw(encode(self._response(has_ended=False)))
        return b"".join(self._event(kind, response=response) for kind in ("created", "in_progress"))

    def end(self) -> bytes:
        # Also for one that is incomplete, since OpenAI's client waits for this event.
        return self._event("completed", response=self._response(has_ended=True))

    def _open(self, block: Block) -> bytes:
        item = self._item(block, "in_progress")
        written = self._event("output_item.added", output_index=block.index, item=item)
        if block.kind == "call":
            return written
        return written + self._within(block, "content_part.added", part=self._part(block))

    def _grow(self, block: Block, text: str, delta: Delta | None) -> bytes:
        if (kind := self._kind(block)) == "custom":
            return b""  # its input is known only once the JSON around it is whole
        more: dict[str, Any] = {"logprobs": []} if kind == "text" else {}
        if delta and delta.logprobs:
            form = LogprobForm(self.fields["top_logprobs"])
            self._logprobs[block.index] += form.of_chat(delta)
            more["logprobs"] = form.of_chat(delta, with_bytes=False) if self.streams else []
        return self._within(block, f"{_KINDS[kind][1]}.delta", delta=text, **more)

    def _close(self, block: Block) -> bytes:
        item, kind, written = self._item(block, "completed"), self._kind(block), b""
        _, name, field = _KINDS[kind]
        more = {field: item.get(field, block.text)}
        if kind == "custom":
            written = self._within(block, f"{name}.delta", delta=item["input"])
        elif kind != "reasoning":
            more |= {"logprobs": []} if kind == "text" else {"name": item["name"]}
        written += self._within(block, f"{name}.done", **more)
        if block.kind != "call":
            written += self._within(block, "content_part.done", part=self._part(block))
        return written + self._event("output_item.done", output_index=block.index, item=item)

    def _event(self, kind: str, **fields: Any) -> bytes:
        fields["type"], fields["sequence_number"] = f"response.{kind}", next(self._numbers)
        return named_event(fields) if self.streams else b""

    def _within(self, block: Block, kind: str, **fields: Any) -> bytes:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(kind, item_id=self._id(block), output_index=block.index, **fields)

    def _kind(self, block: Block) -> str:
        return "custom" if block.call.name in self._input.custom_tools else block.kind

    def _id(self, block: Block) -> str:
        return f"{_KINDS[self._kind(block)][0]}_{block.token}"

    def _part(self, block: Block) -> dict[str, Any]:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        logprobs = self._logprobs.get(block.index, [])
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _item(self, block: Block, status: str) -> dict[str, Any]:
        item, kind = {"id": self._id(block), "status": status}, self._kind(block)
        if block.kind != "call":
            own: dict[str, Any] = {"type": "message", "role": "assistant"}
            content = [self._part(block)] if block.pieces else []
            own = own if kind == "text" else {"type": "reasoning", "summary": []}
            return {**item, **own, "content": content}
        item |= {"call_id": block.call.id, "name": block.call.name}
        if kind == "custom":
            return item | {"type": "custom_tool_call", "input": _free_text(block.text)}
        if block.call.name in self._input.namespaces:
            item["namespace"], item["name"] = self._input.namespaces[block.call.name]
        return item | {"type": "function_call", "arguments": block.text}

    def _response(self, *, has_ended: bool) -> dict[str, Any]:
        answer = self.answer
        settings = dict(answer.prompts[0].settings)
        response = self.fields | {"max_output_tokens": int(settings.pop("max_tokens", 0)) or None}
        response |= settings | {"error": None, "incomplete_details": None}
        if not has_ended:
            return response | {"status": "in_progress", "output": [], "usage": None}
        if is_cut := answer.choices[0].last.finish_reason == "length":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return response | {
            "status": "incomplete" if is_cut else "completed",
            "output": [self._item(block, "completed") for block in self._blocks],
            "usage": {
                "input_tokens": answer.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": answer.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": answer.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
                "total_tokens": answer.prompt_tokens + answer.completion_tokens,
            },
        }


def _free_text(arguments: str) -> str:
    with suppress(InvalidArgumentError):
        return Fields("arguments", parse_json("arguments", arguments)).require("input", text)
    return arguments


class CountResponse(Codec):
    summary, example = "Count its input's tokens", _EXAMPLE

    def _read(self, body: Fields) -> Tokenize:
        self._sampling(body, FIELDS)  # refuses what it cannot count, such as a stored turn
        return Tokenize([ResponseInput(body).chat])

    def whole(self, answer: Answer) -> bytes:
        return encode({"object": "response.input_tokens", "input_tokens": len(answer.token_ids)})

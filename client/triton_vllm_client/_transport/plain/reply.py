"""Reads a plain request's output tensors as the events that a carrier would have brought."""

from array import array
from typing import Any, Final

import msgspec
from tritonclient.grpc import InferResult

from triton_vllm_client._transport.plain.request import Inputs
from triton_vllm_protocol import tensors
from triton_vllm_protocol.errors import FailedPreconditionError
from triton_vllm_protocol.events import Delta, Output, Started, TokenLogprobs, Vector
from triton_vllm_protocol.requests import Generate, Request

UNREPORTED: Final = "unknown"
"""The finish reason when the model has no `finish_reason` output."""

_decode_vector: Final = msgspec.json.Decoder(list[float]).decode
_decode_token_ids: Final = msgspec.json.Decoder(list[int]).decode
_decode_logprobs: Final = msgspec.json.Decoder(list[TokenLogprobs] | None).decode
_decode_prompt_logprobs: Final = msgspec.json.Decoder(list[TokenLogprobs | None] | None).decode


class PlainReply:
    def __init__(self, request: Request, inputs: Inputs) -> None:
        self.inputs = inputs
        self._generation = request if isinstance(request, Generate) else None
        self._choices = self._generation.sampling.get("n", 1) if self._generation else 1
        self._running = set(range(self._choices))
        self._started = False
        streamed = inputs.get(tensors.STREAM) == [True]
        echoes = not streamed and tensors.EXCLUDE_INPUT_IN_OUTPUT not in inputs
        self._echo: bytes = inputs.get(tensors.TEXT_INPUT, [b""])[0] if echoes else b""

    @property
    def complete(self) -> bool:
        return not self._running

    def read(self, response: Any) -> list[Output]:
        outputs = _outputs(response)
        if not (texts := outputs.get(tensors.TEXT_OUTPUT)):
            return []
        prompt_tokens = _element(outputs, tensors.NUM_INPUT_TOKENS, 0, 0)
        if self._generation is None:
            self._running.clear()
            return [Vector(0, 0, array("f", _decode_vector(texts[0])).tobytes(), prompt_tokens)]
        if len(texts) != self._choices:
            raise FailedPreconditionError(
                f"the model sent {len(texts)} choices for n={self._choices}, "
                "so they cannot be told apart; ask for one choice a request"
            )
        events: list[Output] = []
        if not self._started:
            self._started = True
            scores = _element(outputs, tensors.PROMPT_LOGPROBS, 0, b"null")
            events.append(
                Started(0, prompt_tokens, prompt_logprobs=_decode_prompt_logprobs(scores))
            )
        deltas = [self._delta(outputs, index) for index in sorted(self._running)]
        return events + [delta for delta in deltas if delta is not None]

    def endings(self) -> list[Output]:
        """For the choices that were still running when Triton closed the request."""
        if self._generation is None:
            return []
        return [Delta(0, index, "", [], UNREPORTED) for index in sorted(self._running)]

    def _delta(self, outputs: dict[str, list[Any]], index: int) -> Delta | None:
        text = outputs[tensors.TEXT_OUTPUT][index].removeprefix(self._echo).decode(errors="replace")
        token_ids = _decode_token_ids(_element(outputs, tensors.TOKEN_IDS, index, b"[]"))
        count = 0 if token_ids else _element(outputs, tensors.NUM_OUTPUT_TOKENS, index, 0)
        reason = _element(outputs, tensors.FINISH_REASON, index, b"").decode()
        if reason in ("", tensors.UNFINISHED):
            reason = None
            if not (text or token_ids or count):
                return None
        else:
            self._running.discard(index)
        logprobs = _decode_logprobs(_element(outputs, tensors.LOGPROBS, index, b"null"))
        cumulative = _element(outputs, tensors.CUMULATIVE_LOGPROB, index, None)
        return Delta(
            0,
            index,
            text,
            token_ids,
            reason,
            cumulative_logprob=cumulative,
            logprobs=logprobs,
            token_count=count,
        )


def _outputs(response: Any) -> dict[str, list[Any]]:
    result = InferResult(response)
    return {each.name: result.as_numpy(each.name).ravel().tolist() for each in response.outputs}


def _element(outputs: dict[str, list[Any]], name: str, index: int, default: Any) -> Any:
    values = outputs.get(name, ())
    return values[index] if index < len(values) else default

"""Finds the text of each logprob's token in a thread.

vLLM would do so as a step's outputs arrive, by a call of the tokenizer for each. That takes longer
than the step, so every request's outputs would queue behind it.
"""

import copy
import functools
from collections import defaultdict
from typing import Any, Final

from vllm.tokenizers.detokenizer_utils import convert_ids_list_to_tokens
from vllm.v1.engine.logprobs import LogprobsProcessor

from triton_vllm_server.engine.offload.work import in_thread, stop_if_unwanted

_POSITIONS_AT_ONCE: Final = 128
_LOGPROBS_INLINE: Final = 4
_CONTEXT_TOKENS: Final = 4  # a character's bytes may lie in so many
_new_processor: Final = LogprobsProcessor.from_new_request
_unpack_scores: Final = LogprobsProcessor._update_prompt_logprobs


def leave_logprobs_to_us() -> None:
    """From here on, each output with logprobs must pass through a `LogprobTexts`."""
    LogprobsProcessor.from_new_request = lambda tokenizer, request: _new_processor(None, request)
    LogprobsProcessor._update_prompt_logprobs = _keep_packed


def has_logprobs(params: Any) -> bool:
    return params.num_logprobs is not None or params.prompt_logprobs is not None


class LogprobTexts:
    """For the outputs of one request, in their order."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._mender = LogprobsProcessor(tokenizer, None, None, None, None, None)
        self._latest = defaultdict[int, list[int]](list)  # each choice's last tokens
        self._scores: list[Any] | None = None

    async def fill_in(self, output: Any) -> None:
        count = sum(
            len(each.logprobs) * len(each.logprobs[0]) for each in output.outputs if each.logprobs
        )
        if count > _LOGPROBS_INLINE or output.prompt_logprobs:
            await in_thread(self._fill_in, output)
        else:
            self._fill_in(output)

    def _fill_in(self, output: Any) -> None:
        if isinstance(output.prompt_logprobs, _PackedScores):
            if self._scores is None:  # each choice brings the same
                self._scores = output.prompt_logprobs.unpack()
                self._decode(self._scores, [])
            output.prompt_logprobs = self._scores
        for choice in output.outputs:
            self._decode(choice.logprobs or [], self._latest[choice.index])

    def _decode(self, positions: list[Any], latest: list[int]) -> None:
        for position in filter(None, positions if self._tokenizer is not None else ()):
            stop_if_unwanted()
            tokens = list(position)  # the chosen one is first
            alone = [_text_of(self._tokenizer, token) for token in tokens]
            texts = self._mender._verify_tokens(alone, tokens, latest)
            for logprob, text in zip(position.values(), texts, strict=True):
                logprob.decoded_token = text
            latest[:] = [*latest, tokens[0]][-_CONTEXT_TOKENS:]


@functools.cache  # at most a vocabulary
def _text_of(tokenizer: Any, token: int) -> str:
    return str(convert_ids_list_to_tokens(tokenizer, [token])[0])


class _PackedScores:
    """Stands for an output's `prompt_logprobs`, which come all in one step."""

    def __init__(self, processor: Any) -> None:
        self._processor = copy.copy(processor)
        self.tensors: list[Any] = []

    def unpack(self) -> list[Any]:
        for tensors in self.tensors:
            for start in range(0, len(tensors[0]), _POSITIONS_AT_ONCE):
                stop_if_unwanted()
                part = [each[start : start + _POSITIONS_AT_ONCE] for each in tensors[:3]]
                _unpack_scores(self._processor, part)
        return list(self._processor.prompt_logprobs)


def _keep_packed(processor: Any, tensors: Any) -> None:
    if not isinstance(processor.prompt_logprobs, _PackedScores):
        processor.prompt_logprobs = _PackedScores(processor)
    processor.prompt_logprobs.tensors.append(tensors)

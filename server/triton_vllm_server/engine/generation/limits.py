"""What the engine must never be asked, checked on the final request of any way in."""

import copy
from collections.abc import Collection
from typing import Any, Final

from vllm import envs

from triton_vllm_protocol.errors import InvalidArgumentError, Reason
from triton_vllm_protocol.values import refusal

# The GPU's model runner keeps these in fixed tables, and one entry too many kills the engine.
# They hold on a CPU too, so that a request which works there works in production.
_TABLE_SIZES: Final = {"allowed_token_ids": 1024, "logit_bias": 1024, "logprob_token_ids": 128}
_STOP_TOKENS: Final = 128
_BAD_WORDS: Final = getattr(envs, "VLLM_MAX_NUM_BAD_WORDS", 128)
_BAD_WORD_TOKENS: Final = getattr(envs, "VLLM_MAX_BAD_WORDS_TOTAL_TOKENS", 1024)


def check_prompt(llm: Any, token_ids: list[int] | None) -> None:
    check_token_ids(llm, "the prompt's token ids", token_ids)
    model = llm.model_config
    if model.runner_type != "pooling" and len(token_ids or ()) >= model.max_model_len:
        raise InvalidArgumentError(
            f"the prompt leaves no room for an answer: this model's maximum context length is "
            f"{model.max_model_len} tokens",
            Reason.CONTEXT_LENGTH,
        )


def check_token_ids(llm: Any, name: str, token_ids: Collection[int] | None) -> None:
    """An id past the model's tables kills the engine, and vLLM does not check every list."""
    if token_ids:
        size = llm.model_config.get_vocab_size()
        for extreme in (min(token_ids), max(token_ids)):
            if not 0 <= extreme < size:
                raise refusal(name, f"from 0 to {size - 1}", extreme)


def check_sampling_params(llm: Any, params: Any) -> None:
    check_token_ids(llm, "stop_token_ids", params.stop_token_ids)
    for name, size in _TABLE_SIZES.items():
        if token_ids := getattr(params, name):
            check_token_ids(llm, name, token_ids)
            _check_fits(name, len(token_ids), "tokens", size)
    if params.min_tokens and params.stop_token_ids:
        final = copy.deepcopy(params)
        final.update_from_generation_config(
            llm.input_processor.generation_config_fields, llm.renderer.get_eos_token_id()
        )
        unit = "tokens with the model's own stop tokens, and min_tokens is set"
        _check_fits("stop_token_ids", len(final.all_stop_token_ids), unit, _STOP_TOKENS)
    if params.bad_words and llm.renderer.tokenizer is not None:
        final = copy.copy(params)
        final.update_from_tokenizer(llm.renderer.tokenizer)
        words, forms = final.bad_words_token_ids, "with and without a leading blank"
        _check_fits("bad_words", len(words), f"words, {forms}", _BAD_WORDS)
        _check_fits("bad_words", sum(map(len, words)), f"tokens, {forms}", _BAD_WORD_TOKENS)


def _check_fits(name: str, count: int, unit: str, size: int) -> None:
    if count > size:
        raise InvalidArgumentError(f"{name} comes to {count} {unit}; the limit is {size}")

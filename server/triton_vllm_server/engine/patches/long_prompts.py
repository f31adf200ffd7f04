"""Tokenizes of a long prompt only what will be kept, or else all of it in pieces.

Every release needs it: vLLM gives the tokenizer the whole text, even to refuse it.
"""

import functools
from typing import Any

from vllm.utils.async_utils import make_async

from triton_vllm_server.engine.prompts import long_texts


def tokenize_in_pieces(renderer: Any) -> None:
    tokenize = functools.partial(_tokenize, renderer, renderer._tokenize_prompt)
    renderer._tokenize_prompt = tokenize
    renderer._tokenize_prompt_async = make_async(tokenize, executor=renderer._executor)


def _tokenize(renderer: Any, tokenize_whole: Any, prompt: dict[str, Any], params: Any) -> Any:
    text = prompt["prompt"]
    if len(text) <= long_texts.PIECE:
        return tokenize_whole(prompt, params)
    tokenizer = renderer.get_tokenizer()
    encode = functools.partial(tokenizer.encode, add_special_tokens=False)
    kept, side = params.truncate_prompt_tokens, tokenizer.truncation_side
    if kept is not None:
        side = params.truncation_side or side
    if kept is None or kept < 0:
        kept = params.max_total_tokens and params.max_total_tokens + 1  # enough to be refused
    if kept is None:
        tokens = long_texts.encode_in_pieces(encode, text)
        if params.add_special_tokens:
            tokens = long_texts.with_special_tokens(tokenizer, tokens)
        return {**prompt, "prompt_token_ids": tokens}
    part = long_texts.cut(encode, text, kept, keep_end=side == "left")
    return {**tokenize_whole({**prompt, "prompt": part}, params), "prompt": text}

"""Takes the long stretches of vLLM's front end off its event loop, for every way in."""

import functools
from typing import Any

from vllm.utils.async_utils import make_async

from triton_vllm_server.engine.generation import long_texts
from triton_vllm_server.engine.generation.grammars import Grammars
from triton_vllm_server.engine.generation.logprobs import leave_logprobs_to_us
from triton_vllm_server.engine.offload.work import share


def unburden(llm: Any, grammars: Grammars | None) -> None:
    """From here on, requests must go through `submit`, which does what vLLM no longer will."""
    renderer, model = llm.renderer, llm.model_config
    # Such a model's pictures pass through this executor, and their cache has no lock.
    embeds_pictures = model.runner_type == "pooling" and model.is_multimodal_model
    share(renderer._executor, model.renderer_num_workers, is_thread_safe=not embeds_pictures)
    tokenize = functools.partial(_tokenize, renderer, renderer._tokenize_prompt)
    renderer._tokenize_prompt = tokenize
    renderer._tokenize_prompt_async = make_async(tokenize, executor=renderer._executor)
    llm.grammars = grammars  # for `submit`
    leave_logprobs_to_us()


def _tokenize(renderer: Any, tokenize_whole: Any, prompt: dict[str, Any], params: Any) -> Any:
    text = prompt["prompt"]
    if len(text) <= long_texts.PIECE or params.return_token_offsets:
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

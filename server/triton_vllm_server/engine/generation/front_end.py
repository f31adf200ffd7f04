"""Takes the long stretches of vLLM's front end off its event loop, for every way in."""

import functools
from typing import Any, Final

from vllm.sampling_params import SamplingParams
from vllm.utils.async_utils import make_async

from triton_vllm_server.engine.generation import long_texts
from triton_vllm_server.engine.generation.logprobs import leave_logprobs_to_us
from triton_vllm_server.engine.offload.work import in_thread, share

_check_grammar: Final = SamplingParams._validate_structured_outputs


def unburden(llm: Any) -> None:
    """From here on, requests must go through `submit`, which does what vLLM no longer will."""
    renderer, model = llm.renderer, llm.model_config
    # Such a model's pictures pass through this executor, and their cache has no lock.
    embeds_pictures = model.runner_type == "pooling" and model.is_multimodal_model
    share(renderer._executor, model.renderer_num_workers, is_thread_safe=not embeds_pictures)
    tokenize = functools.partial(_tokenize, renderer, renderer._tokenize_prompt)
    renderer._tokenize_prompt = tokenize
    renderer._tokenize_prompt_async = make_async(tokenize, executor=renderer._executor)
    SamplingParams._validate_structured_outputs = lambda *args: None
    leave_logprobs_to_us()


async def check_grammar(llm: Any, params: Any) -> None:
    """A grammar's size says little about how long this takes."""
    config = llm.vllm_config.structured_outputs_config
    await in_thread(_check_grammar, params, llm.model_config, config, llm.renderer.tokenizer)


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

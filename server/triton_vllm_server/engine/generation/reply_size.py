"""The limit on a reply's logprobs: its prompts, times choices, times tokens, times logprobs."""

from typing import Any

from triton_vllm_server.config.settings import Settings

_NAME = "the number of logprobs asked for (prompts times n times tokens times logprobs)"


def fit_reply(
    settings: Settings, model: Any, prompts: list[tuple[int, Any]], *, is_open_ended: bool
) -> None:
    """Takes the length and the sampling parameters of each of one request's prompts.

    A request that names no `max_tokens` is given as many as fit.
    """
    scores = a_token = answers = 0
    for length, params in prompts:
        width = params.n * _width(params.num_logprobs, model)
        scores += params.n * length * _width(params.prompt_logprobs, model)
        a_token += width
        answers += width * _tokens(length, params, model)
    if is_open_ended and a_token and scores + answers > settings.max_reply_logprobs:
        room = max((settings.max_reply_logprobs - scores) // a_token, 1)
        for length, params in prompts:
            params.max_tokens = max(min(room, _tokens(length, params, model)), params.min_tokens)
        return fit_reply(settings, model, prompts, is_open_ended=False)
    return settings.check_size(_NAME, scores + answers, "max_reply_logprobs")


def _width(logprobs: int | None, model: Any) -> int:
    if logprobs is None:
        return 0
    return int(model.get_vocab_size() if logprobs == -1 else max(logprobs, 1))


def _tokens(prompt_length: int, params: Any, model: Any) -> int:
    room = max(model.max_model_len - prompt_length, 1)
    return int(min(params.max_tokens or room, room))

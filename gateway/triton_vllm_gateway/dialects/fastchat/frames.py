"""A frame: everything that a generation has produced so far."""

from collections.abc import Sequence
from typing import Any, Final

from triton_vllm_client import Completion
from triton_vllm_gateway.dialects.fastchat.parameters import GenerationBody
from triton_vllm_protocol.events import TokenLogprobs

_LOWEST_LOGPROB: Final = -9999.0  # JSON has no infinity


def build_frame(body: GenerationBody, completion: Completion) -> dict[str, Any]:
    choice = completion.choices[0]
    only_scoring = body.max_new_tokens == 0
    token_ids = () if only_scoring else choice.token_ids
    prompt_tokens = completion.usage.prompt_tokens
    reason = choice.finish_reason
    frame = {
        "text": (body.prompt if body.echo else "") + ("" if only_scoring else choice.text),
        "error_code": 0,
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": len(token_ids),
            "total_tokens": prompt_tokens + len(token_ids),
        },
        "finish_reason": reason and ("length" if only_scoring or reason == "length" else "stop"),
    }
    if body.logprobs is not None:
        positions = [
            *(completion.prompt_logprobs or ()),
            *(choice.logprobs or ())[: len(token_ids)],
        ]
        frame["logprobs"] = _logprobs(body.prompt, positions, len(token_ids))
    return frame


def _logprobs(
    prompt: str, positions: Sequence[TokenLogprobs | None], generated: int
) -> dict[str, list[Any]]:
    """OpenAI's form. vLLM lists the token that stands at a position before its rivals."""
    chosen = [next(iter(each.values())) if each else None for each in positions]
    tokens = [(each.decoded_token or "") if each else "" for each in chosen]
    if positions and positions[0] is None:  # the first token has no score, and so no text
        rest = "".join(tokens[: len(tokens) - generated])
        tokens[0] = prompt.removesuffix(rest) if prompt.endswith(rest) else ""
    offsets, offset = [], 0
    for token in tokens:
        offsets.append(offset)
        offset += len(token)
    return {
        "text_offset": offsets,
        "tokens": tokens,
        "token_logprobs": [each and _finite(each.logprob) for each in chosen],
        "top_logprobs": [
            each and {rival.decoded_token or "": _finite(rival.logprob) for rival in each.values()}
            for each in positions
        ],
    }


def _finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)

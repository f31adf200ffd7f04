"""Writes a heavy call's JSON in pieces, since pydantic and `json` hold the GIL until they end."""

import functools
from typing import Any, Final

import msgspec
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from pydantic_core import to_json
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionResponse
from vllm.entrypoints.openai.completion.protocol import CompletionResponse
from vllm.entrypoints.openai.responses.protocol import ResponsesResponse
from vllm.entrypoints.serve.tokenize.protocol import TokenizeResponse

from triton_vllm_server.engine.http.call import CURRENT_CALL
from triton_vllm_server.engine.offload.work import is_heavy, stop_if_unwanted

_LEADS_TO_TOKENS: Final = {
    *("choices", "output", "content"),
    *("logprobs", "top_logprobs", "prompt_logprobs", "tokens", "token_strs"),
}
_ITEMS_AT_ONCE: Final = 64


@functools.cache
def write_in_pieces() -> None:
    """Every route ends in `JSONResponse(reply.model_dump())`."""
    for reply in (ChatCompletionResponse, CompletionResponse, ResponsesResponse, TokenizeResponse):
        reply.model_dump = _if_heavy(_dump, reply.model_dump)
    JSONResponse.render = _if_heavy(_render, JSONResponse.render)


def _if_heavy(instead: Any, usual: Any) -> Any:
    def method(*args: Any, **options: Any) -> Any:
        is_large = is_heavy() and not CURRENT_CALL.get().plan.stream
        return (instead if is_large else usual)(*args, **options)

    return method


def _dump(value: Any, **options: Any) -> Any:
    """As `model_dump`, but with the lists that grow by the token already written."""
    if isinstance(value, BaseModel):
        bulky = {name: each for name, each in value if _is_bulky(name, each)}
        rest = BaseModel.model_dump(value, exclude=set(bulky), **options)
        return rest | {name: _dump(each, **options) for name, each in bulky.items()}
    if isinstance(value[-1], BaseModel) and not hasattr(value[-1], "token"):
        return [_dump(each, **options) for each in value]
    return _written(value, functools.partial(to_json, by_alias=options.get("by_alias", False)))


def _is_bulky(name: str, value: Any) -> bool:
    return name in _LEADS_TO_TOKENS and isinstance(value, BaseModel | list) and bool(value)


def _render(response: Any, content: dict[str, Any]) -> bytes:
    encode = msgspec.json.encode
    lists = {name: _written(each, encode) for name, each in content.items() if type(each) is list}
    return encode(content | lists)


def _written(items: list[Any], encode: Any) -> msgspec.Raw:
    pieces = []
    for start in range(0, len(items), _ITEMS_AT_ONCE):
        stop_if_unwanted()
        pieces.append(encode(items[start : start + _ITEMS_AT_ONCE])[1:-1])
    return msgspec.Raw(b"[%b]" % b",".join(pieces))

"""The bodies of the routes that score pairs, as Cohere's and Jina's clients write them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Final

import msgspec

from triton_vllm_protocol.tasks import COHERE_RERANK, TASKS
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.checkpoint.sentence_model import SentenceModel
from triton_vllm_server.engine.generation import long_texts

QUERIES: Final = ("query", "queries", "text_1", "data_1")


_FROM_0_TO_1: Final = ("/v1/rerank", COHERE_RERANK)  # as Cohere and Jina define their scores


def prepare_pairs(
    path: str, body: dict[str, Any], limits: Settings, llm: Any, saved: SentenceModel
) -> Callable[[bytes], bytes] | None:
    """Returns what the reply then needs, if anything."""
    context_length = llm.model_config.max_model_len
    for name in [name for name, value in body.items() if value is None]:
        del body[name]
    if type(body.get("documents")) is list:
        body["documents"] = list(map(_unwrapped, body["documents"]))
    lists = (body.get(name) for name in TASKS["rerank"].batches)
    count = max((len(each) for each in lists if type(each) is list), default=1)
    size = max(_size_of_one(body.get(name)) for name in QUERIES)
    limits.check_size("the query, once for each document,", size * count, "max_prompt_bytes")
    if path == COHERE_RERANK:  # which cuts long documents, by default at more than many models take
        body.setdefault("truncate_prompt_tokens", -1)
        if type(cut := body.get("max_tokens_per_doc")) is int and cut >= context_length:
            del body["max_tokens_per_doc"]
    prompt_name, documents = body.pop("prompt_name", None), body.get("documents")
    for name in body.keys() & QUERIES:
        body[name] = saved.prompted(body[name], prompt_name)
    # vLLM tokenizes a pair whole, even to refuse it.
    tokenizer = llm.renderer.get_tokenizer()
    encode = partial(tokenizer.encode, add_special_tokens=False)
    keep_end = body.get("truncation_side", tokenizer.truncation_side) == "left"
    shorten = partial(long_texts.cut, encode, tokens=context_length, keep_end=keep_end)
    for name in body.keys() & {*QUERIES, *TASKS["rerank"].batches}:
        body[name] = _with_texts(shorten, body[name])
    if is_logit := path in _FROM_0_TO_1 and body.get("use_activation") is not False:
        body["use_activation"] = False
    if "rerank" in path and (is_logit or body.get("documents") != documents):
        return partial(_amend_ranking, documents, is_logit)
    return None


def _with_texts(change: Callable[[str], str], value: Any) -> Any:
    match value:
        case str(text):
            return change(text)
        case list(items):
            return [_with_texts(change, item) for item in items]
        case dict(parts):
            texts = parts.keys() & {"text", "content"}
            return parts | {name: _with_texts(change, parts[name]) for name in texts}
    return value


def _amend_ranking(documents: Any, is_logit: bool, reply: bytes) -> bytes:
    ranking = msgspec.json.decode(reply)
    for result in ranking["results"]:
        given = documents[result["index"]] if isinstance(documents, list) else documents
        if isinstance(given, str):
            result["document"]["text"] = given
        if is_logit:
            result["relevance_score"] = (1 + math.tanh(result["relevance_score"] / 2)) / 2
    return msgspec.json.encode(ranking)


def _unwrapped(document: Any) -> Any:
    match document:
        case {"text": str(text)}:
            return text
    return document


def _size_of_one(query: Any) -> int:
    """Several queries each go with one document."""
    match query:
        case str(text) | [str(text)]:
            return len(text.encode())
    return 0

"""The bodies of the routes that score pairs, as Cohere's and Jina's clients write them."""

from typing import Any, Final

from triton_vllm_protocol.tasks import COHERE_RERANK, TASKS
from triton_vllm_server.config.settings import Settings

QUERIES: Final = ("query", "queries", "text_1", "data_1")


def prepare_pairs(path: str, body: dict[str, Any], limits: Settings, context_length: int) -> None:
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

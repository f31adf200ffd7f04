"""Every route that gives a model work, with its codec. FastChat's are the worker's own."""

from collections.abc import Mapping
from typing import Final

from triton_vllm_protocol import tasks
from triton_vllm_protocol.dialects import (
    anthropic,
    ollama,
    openai,
    pooling,
    responses,
    speech,
    tei,
    tokens,
)
from triton_vllm_protocol.dialects.codec import Codec
from triton_vllm_protocol.dialects.tensorrt_llm import Generation
from triton_vllm_protocol.errors import NotFoundError
from triton_vllm_protocol.values import brief

SECTIONS: Final[Mapping[str, Mapping[str, type[Codec]]]] = {
    "OpenAI": {
        tasks.COMPLETIONS: openai.Completions,
        "/v1/chat/completions": openai.ChatCompletions,
        tasks.EMBEDDINGS: pooling.Embeddings,
        "/tokenize": tokens.Tokenization,
        "/detokenize": tokens.Detokenization,
    },
    "Ollama": {
        "/api/chat": ollama.Chats,
        "/api/generate": ollama.Completions,
        **dict.fromkeys(("/api/embed", "/api/embeddings"), ollama.Embeddings),
    },
    "text-embeddings-inference": {"/embed": tei.Embeddings},
    "Responses": {
        tasks.RESPONSES: responses.Responses,
        tasks.COUNT_RESPONSE: responses.CountResponse,
    },
    "Anthropic": {
        "/v1/messages": anthropic.Messages,
        "/v1/messages/count_tokens": anthropic.CountMessages,
    },
    "Reranking and classifying": {
        tasks.RERANK: tei.Reranking,
        **dict.fromkeys((tasks.JINA_RERANK, tasks.COHERE_RERANK), pooling.Reranking),
        **dict.fromkeys(("/score", "/v1/score"), pooling.PairScores),
        tasks.CLASSIFY: pooling.Labels,
        tasks.POOLING: pooling.RawOutputs,
    },
    "Speech": dict.fromkeys((tasks.TRANSCRIPTIONS, tasks.TRANSLATIONS), speech.Speech),
    "TensorRT-LLM": {"/generate": Generation},
}
ROUTES: Final = {path: codec for routes in SECTIONS.values() for path, codec in routes.items()}


def codec_for(path: str) -> type[Codec]:
    if path not in ROUTES:
        raise NotFoundError(f"there is no route {brief(path)}; the routes are {', '.join(ROUTES)}")
    return ROUTES[path]

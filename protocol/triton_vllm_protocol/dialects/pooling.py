"""OpenAI's embeddings, Cohere's and Jina's reranking, and vLLM's scores, labels and raw outputs."""

import base64
import math
from abc import abstractmethod
from typing import Any, ClassVar, Final

from msgspec import Raw
from msgspec.json import encode

from triton_vllm_protocol.answers import Answer
from triton_vllm_protocol.dialects.codec import Codec, read_prompts
from triton_vllm_protocol.dialects.openai import read_chat
from triton_vllm_protocol.events import Vector
from triton_vllm_protocol.requests import Chat, Classify, Embed, Pool, Prompt, Rerank
from triton_vllm_protocol.sampling import FIELDS, PROMPT_FIELDS
from triton_vllm_protocol.tasks import COHERE_RERANK, JINA_RERANK
from triton_vllm_protocol.values import (
    Fields,
    boolean,
    fault_in,
    json_object,
    one_of,
    refusal,
    text,
)

_count: Final = FIELDS["min_tokens"]
_DOCUMENTS: Final = {"model": "reranker", "documents": ["Cats purr.", "Oslo is in Norway."]}
_ONE_VALUE_ONLY: Final = {
    "embed_dtype": one_of("float32"),
    "endianness": one_of("little", "native"),
    "padding": one_of("do_not_pad"),
}


class _Vectors(Codec):
    """Each input gives one entry of the reply's `data`."""

    prefix: ClassVar[str]

    @abstractmethod
    def _entry(self, vector: Vector) -> dict[str, Any]: ...

    def _options(self, body: Fields) -> dict[str, Any]:
        for name, reader in _ONE_VALUE_ONLY.items():
            body.read(name, reader)
        self._is_packed = body.read("encoding_format", one_of("float", "base64")) == "base64"
        return {
            "sampling": self._sampling(body, PROMPT_FIELDS, own=FIELDS.keys() - PROMPT_FIELDS),
            "use_activation": body.read("use_activation", boolean),
            "prompt_name": body.read("prompt_name", text),
            "input_type": body.read("input_type", text),
        }

    def _inputs(self, body: Fields) -> list[Prompt]:
        match body.given.get("messages") or body.given.get("input"):
            case [dict(), *_] as messages:
                chats = [messages]
            case [[dict(), *_], *_] as chats:
                pass
            case _:
                return body.require("input", read_prompts)
        bodies = (Fields("", body.given | {"messages": each}) for each in chats)
        return [read_chat(each, add_generation_prompt=False) for each in bodies]

    def whole(self, answer: Answer) -> bytes:
        vectors = sorted(answer.vectors.items())
        data = [Raw(encode({"index": index} | self._entry(vector))) for index, vector in vectors]
        return self._reply(answer, object="list", created=self.created, data=data)

    def _reply(self, answer: Answer, **fields: Any) -> bytes:
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), answer.prompt_tokens)
        head = {"id": f"{self.prefix}-{self.origin.id}", "model": self.origin.model}
        return encode(head | fields | {"usage": usage})

    def _values(self, vector: Vector) -> Any:
        if self._is_packed:
            return base64.b64encode(vector.data).decode()
        values, step = vector.values, vector.row_length
        return [values[at : at + step] for at in range(0, len(values), step)] if step else values


class Embeddings(_Vectors):
    task, prefix = "embed", "embd"
    summary, example = "Embed texts", {"model": "embedder", "input": ["a cat", "a dog"]}

    def _read(self, body: Fields) -> Embed:
        dimensions = body.read("dimensions", FIELDS["max_tokens"])
        return Embed(self._inputs(body), dimensions=dimensions, **self._options(body))

    def _entry(self, vector: Vector) -> dict[str, Any]:
        return {"object": "embedding", "embedding": self._values(vector)}


class RawOutputs(_Vectors):
    task, prefix = "pool", "pooling"
    summary, example = "A model's raw outputs", {"model": "classifier", "input": ["It came late."]}

    def _read(self, body: Fields) -> Pool:
        if body.given.get("dimensions"):
            raise fault_in("dimensions", "is not supported on /pooling")
        return Pool(self._inputs(body), output=body.read("task", text), **self._options(body))

    def _entry(self, vector: Vector) -> dict[str, Any]:
        return {"object": "pooling", "data": self._values(vector)}


class Labels(_Vectors):
    task, prefix = "classify", "classify"
    summary, example = "Label texts", RawOutputs.example

    def _read(self, body: Fields) -> Classify:
        return Classify(self._inputs(body), **self._options(body))

    def _entry(self, vector: Vector) -> dict[str, Any]:
        return {"label": vector.label, "probs": vector.values, "num_classes": len(vector.values)}


class PairScores(_Vectors):
    task, prefix = "rerank", "score"
    summary, example = "Score pairs of texts", _DOCUMENTS | {"queries": "Where is Oslo?"}
    names: ClassVar[tuple[tuple[str, ...], ...]] = (
        ("documents", "items", "text_2", "data_2"),
        ("queries", "text_1", "data_1"),
    )

    def _read(self, body: Fields) -> Rerank:
        documents, queries = (
            body.require(next(filter(body.given.__contains__, names), names[0]), _passages)
            for names in self.names
        )
        request = Rerank(documents, queries=queries, **self._options(body))
        request.max_tokens_per_query = body.read("max_tokens_per_query", _count) or 0
        request.max_tokens_per_doc = body.read("max_tokens_per_doc", _count) or 0
        request.chat_template_kwargs = body.read("chat_template_kwargs", json_object) or {}
        if instruction := body.read("instruction", text):
            request.chat_template_kwargs.setdefault("instruction", instruction)
        return request

    def _entry(self, vector: Vector) -> dict[str, Any]:
        return {"object": "score", "score": vector.values[0]}


class Reranking(PairScores):
    summary, example = "Rank documents", _DOCUMENTS | {"query": "Where is Oslo?", "top_n": 1}
    names = (("documents",), ("query",))

    def _read(self, body: Fields) -> Rerank:
        request, path = super()._read(body), self.origin.path
        self._top_n = body.read("top_n", _count) or None
        if path == COHERE_RERANK:
            request.sampling.setdefault("truncate_prompt_tokens", -1)
        # Cohere and Jina define their scores from 0 to 1, and a model's own may be logits.
        is_bounded = path in (COHERE_RERANK, JINA_RERANK)
        self._squashes = is_bounded and request.use_activation is not False
        if self._squashes:
            request.use_activation = False
        return request

    def whole(self, answer: Answer) -> bytes:
        results = []
        for score, index in ranked(answer)[: self._top_n]:
            given = self.request.prompts[index]
            shown = {"text": given}
            if isinstance(given, Chat):
                shown = {"multi_modal": given.messages[0]["content"]}
            score = sigmoid(score) if self._squashes else score
            results.append({"index": index, "document": shown, "relevance_score": score})
        return self._reply(answer, results=results)


def sigmoid(logit: float) -> float:
    return (1 + math.tanh(logit / 2)) / 2


def ranked(answer: Answer) -> list[tuple[float, int]]:
    """Each document's score and place, the best first."""
    scores = [(vector.values[0], index) for index, vector in sorted(answer.vectors.items())]
    return sorted(scores, key=lambda each: -each[0])


def _passages(name: str, value: Any) -> list[Prompt]:
    if value == []:
        raise fault_in(name, "must not be empty")
    return [_passage(name, each) for each in (value if type(value) is list else [value])]


def _passage(name: str, value: Any) -> Prompt:
    match value:
        case str(passage) | {"text": str(passage)}:
            return passage
        case {"content": list(parts)}:
            return Chat([{"role": "user", "content": parts}])
    raise refusal(f"each of {name}", "a string, or an object with text or content", value)

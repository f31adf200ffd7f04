"""The bodies of text-embeddings-inference's `/embed` and `/rerank`."""

from typing import Any, Final

from msgspec.json import encode

from triton_vllm_protocol.answers import Answer
from triton_vllm_protocol.dialects import pooling
from triton_vllm_protocol.dialects.codec import Codec, Origin, read_prompts
from triton_vllm_protocol.dialects.errors import TEI_ERRORS
from triton_vllm_protocol.requests import MAX_SEQUENCES, Embed, Rerank
from triton_vllm_protocol.sampling import FIELDS
from triton_vllm_protocol.values import Fields, list_of, one_of, refusal, text

_side: Final = one_of("left", "right", "Left", "Right")
_texts: Final = list_of(text, MAX_SEQUENCES, shortest=1)


def _truncation(body: Fields) -> dict[str, Any]:
    side = body.read("truncation_direction", _side) or "right"
    if body.flag("truncate") and side.lower() == "left":  # vLLM would cut the first marker off too
        raise refusal("truncation_direction", "'right'", side)
    return {"truncate_prompt_tokens": -1} if body.flag("truncate") else {}


class Embeddings(Codec):
    task, errors = "embed", TEI_ERRORS
    summary, example = (
        "Embed texts, as text-embeddings-inference does",
        {"inputs": ["a cat", "a dog"]},
    )

    def _read(self, body: Fields) -> Embed:
        return Embed(
            body.require("inputs", read_prompts),
            _truncation(body),
            use_activation=body.flag("normalize", True),
            prompt_name=body.read("prompt_name", text),
            dimensions=body.read("dimensions", FIELDS["max_tokens"]),
        )

    def whole(self, answer: Answer) -> bytes:
        return encode([vector.values for _, vector in sorted(answer.vectors.items())])


class Reranking(Codec):
    """vLLM has a route of the same path, whose body has `documents` in place of `texts`."""

    task = "rerank"
    summary, example = pooling.Reranking.summary, pooling.Reranking.example

    def __new__(cls, body: Fields, origin: Origin) -> Any:
        return super().__new__(cls) if "texts" in body.given else pooling.Reranking(body, origin)

    def _read(self, body: Fields) -> Rerank:
        self._is_raw, self._shows_text = body.flag("raw_scores"), body.flag("return_text")
        texts, query = body.require("texts", _texts), body.require("query", text)
        return Rerank([*texts], _truncation(body), queries=[query], use_activation=False)

    def whole(self, answer: Answer) -> bytes:
        return encode(
            [
                {"index": index, "score": score if self._is_raw else pooling.sigmoid(score)}
                | ({"text": self.request.prompts[index]} if self._shows_text else {})
                for score, index in pooling.ranked(answer)
            ]
        )

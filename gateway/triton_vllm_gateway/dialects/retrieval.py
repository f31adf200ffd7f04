"""Reranking as Cohere and Jina have it, with vLLM's routes for scores, labels and raw outputs."""

from functools import partial

from triton_vllm_gateway.api import Api
from triton_vllm_gateway.dialects.relay import relay
from triton_vllm_gateway.http.routing import Operation
from triton_vllm_protocol.tasks import TASKS


class RetrievalApi(Api):
    def operations(self) -> list[Operation]:
        documents = {"model": "reranker", "documents": ["Cats purr.", "Oslo is in Norway."]}
        rerank = ("Rank documents", documents | {"query": "Where is Oslo?", "top_n": 1})
        score = ("Score pairs of texts", documents | {"queries": "Where is Oslo?"})
        texts = {"model": "classifier", "input": ["It came late."]}
        routes = {path: rerank if "rerank" in path else score for path in TASKS["rerank"].routes}
        routes |= {
            "/classify": ("Label texts", texts),
            "/pooling": ("A model's raw outputs", texts),
        }
        whole = partial(relay, self, streams=False)
        return [Operation("POST", path, whole, *described) for path, described in routes.items()]

"""Answers a question from documents.txt: embed, search, rerank, then generate as a stream."""

import json
import os
import sys
from functools import cache
from pathlib import Path

import numpy as np

sys.path.append(os.environ.get("TRITON_VLLM_BACKEND_PATH", "."))  # llm-server's own copy

from triton_vllm_server.pipeline import Pipeline, PipelineCall

DOCUMENTS = Path(__file__).with_name("documents.txt").read_text("utf-8").splitlines()
CANDIDATES = 4


def embed(call, text):
    return json.loads(call.ask("embedder", embedding_request={"input": text}))


@cache
def index():
    """Built at the first question, since the embedder may load after this model."""
    nobodys = PipelineCall()
    return np.array([embed(nobodys, document) for document in DOCUMENTS])


def best_document(call):
    nearest = np.argsort(index() @ embed(call, call.text))[::-1][:CANDIDATES]
    candidates = [DOCUMENTS[each] for each in nearest]
    ranking = call.ask("reranker", rerank_request={"query": call.text, "documents": candidates})
    return candidates[json.loads(ranking)["results"][0]["index"]]


class TritonPythonModel(Pipeline):
    def answer(self, call):
        prompt = f"{best_document(call)}\n\nAnswer from the text above. {call.text}"
        messages = [{"role": "user", "content": prompt}]
        return call.stream("vllm_model", messages=messages, **call.settings)

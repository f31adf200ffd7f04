"""Answers a question from documents.txt: embed, search, rerank, then generate as a stream."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

DOCUMENTS = Path(__file__).with_name("documents.txt").read_text("utf-8").splitlines()
CANDIDATES = 4
EXTRAS = ["finish_reason", "num_input_tokens", "num_output_tokens"]


def call(model, outputs=(), **inputs):
    """Yield each response of another model in this Triton."""
    tensors = [pb_utils.Tensor(name, as_array(value)) for name, value in inputs.items()]
    request = pb_utils.InferenceRequest(
        model_name=model, inputs=tensors, requested_output_names=["text_output", *outputs]
    )
    error = None
    for response in request.exec(decoupled=True):  # to its end, or Triton cannot unload this model
        if response.has_error():
            error = response.error().message()
        elif response.output_tensors():
            yield response
    if error:
        raise pb_utils.TritonModelException(error)


def as_array(value):
    if isinstance(value, np.ndarray):
        return value
    return np.array([value]) if value is True else np.array([json.dumps(value).encode()], object)


def ask(model, **inputs):
    (response,) = call(model, **inputs)
    return json.loads(pb_utils.get_output_tensor_by_name(response, "text_output").as_numpy()[0])


def embed(text):
    return ask("embedder", embedding_request={"input": text})


@cache
def index():
    """Built at the first question, since the embedder may load after this model."""
    return np.array([embed(document) for document in DOCUMENTS])


def best_document(question):
    nearest = np.argsort(index() @ embed(question))[::-1][:CANDIDATES]
    candidates = [DOCUMENTS[each] for each in nearest]
    ranking = ask("reranker", rerank_request={"query": question, "documents": candidates})
    return candidates[ranking["results"][0]["index"]]


def answer(text_input, **settings):
    question = text_input[0].decode()
    prompt = f"{best_document(question)}\n\nAnswer from the text above. {question}"
    messages = [{"role": "user", "content": prompt}]
    flags = {f"return_{name}": True for name in EXTRAS}
    return call("vllm_model", EXTRAS, messages=messages, **flags, **settings)


def respond(inputs, sender):
    last = None
    try:
        for response in answer(**inputs):
            sender.send(pb_utils.InferenceResponse(response.output_tensors()))
    except Exception as error:
        last = pb_utils.InferenceResponse([], pb_utils.TritonError(str(error)))
    sender.send(last, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


class TritonPythonModel:
    def initialize(self, args):
        self.threads = ThreadPoolExecutor(32)  # so that vLLM can batch the questions

    def execute(self, requests):
        for request in requests:
            inputs = {tensor.name(): tensor.as_numpy().copy() for tensor in request.inputs()}
            self.threads.submit(respond, inputs, request.get_response_sender())

    def finalize(self):
        self.threads.shutdown()

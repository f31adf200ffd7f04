"""Stops a question that holds a card number, and hides e-mail addresses from the model."""

import json
import re

import numpy as np
import triton_python_backend_utils as pb_utils

CARD_NUMBER = re.compile(r"\b\d{4}([ -]?\d{4}){3}\b")
ADDRESS = re.compile(r"[\w.+-]{1,64}@[\w-]+(\.[\w-]+)+")
RULES = "You are a polite assistant. Answer in one sentence."


def check(request):
    text = pb_utils.get_input_tensor_by_name(request, "question").as_numpy()[0]
    question = text.decode(errors="replace")
    if CARD_NUMBER.search(question):
        # By this code, the SDK and the gateway know that the fault is the caller's.
        refusal = pb_utils.TritonError("INVALID_ARGUMENT: remove the card number and ask again")
        return pb_utils.InferenceResponse([], refusal)
    messages = [
        {"role": "system", "content": RULES},
        {"role": "user", "content": ADDRESS.sub("[address]", question)},
    ]
    return pb_utils.InferenceResponse(
        [
            pb_utils.Tensor("messages", np.array([json.dumps(messages).encode()], object)),
            pb_utils.Tensor("passed", np.array([True])),
        ]
    )


class TritonPythonModel:
    def execute(self, requests):
        return [check(request) for request in requests]

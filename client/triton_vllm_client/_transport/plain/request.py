"""A request as plain tensors."""

import base64
from typing import Any, Final

import msgspec
from tritonclient.grpc import service_pb2

from triton_vllm_client._transport.messages import add_input, set_parameters
from triton_vllm_client._transport.plain.steps import BackendSteps
from triton_vllm_protocol import tensors
from triton_vllm_protocol.errors import FailedPreconditionError, Reason
from triton_vllm_protocol.requests import Embed, Generate, Request

UNCAPPED: Final = 2**31 - 1
"""NVIDIA's backend cannot take a null `max_tokens`. vLLM stops at the end of the context."""

_PROMPT_INPUTS: Final = (tensors.CARRIER, tensors.TEXT_INPUT, tensors.EMBEDDING_REQUEST)

Inputs = dict[str, list[Any]]


class Signature:
    """The tensors that a model's metadata lists."""

    def __init__(self, model: str, metadata: Any, steps: BackendSteps = BackendSteps()) -> None:  # noqa: B008
        self.model = model
        self.steps = steps
        self.is_ensemble = metadata.platform == "ensemble"
        self.inputs = {tensor.name: len(tensor.shape) for tensor in metadata.inputs}  # to ranks
        self.outputs = {tensor.name for tensor in metadata.outputs}
        if not any(name in self.inputs for name in _PROMPT_INPUTS):
            raise FailedPreconditionError(
                f"{model!r} is not a language model: it has no {tensors.TEXT_INPUT!r} input",
                Reason.NOT_A_LANGUAGE_MODEL,
            )
        self._stand_ins = steps.stand_ins - self.inputs.keys()
        self.inputs |= dict.fromkeys(self._stand_ins, 0)
        # Any model may call its input `text_input`; a pipeline may hide the sampling fields.
        known = self.inputs.keys() & {tensors.SAMPLING_PARAMETERS, tensors.EMBEDDING_REQUEST}
        self.task = "generate" if known or tensors.TEXT_OUTPUT in self.outputs else "other"

    def inputs_for(self, request: Request) -> Inputs:
        """Raises if the model lacks a tensor that the request cannot do without."""
        if len(request.prompts) > 1:
            raise self._lacks(tensors.CARRIER, "take several prompts at once")
        if isinstance(request, Generate):
            inputs = self._generation(request)
        elif isinstance(request, Embed):
            inputs = self._embedding(request)
        else:
            raise self._lacks(tensors.CARRIER, type(request).__name__.lower())
        if tensors.TEXT_INPUT in self.inputs and tensors.TEXT_INPUT not in inputs:
            inputs[tensors.TEXT_INPUT] = [b""]  # ignored, but many models require it
        for output, flag in tensors.RETURN_FLAGS.items():
            if flag in self.inputs:
                inputs[flag] = [output in self.outputs and _is_wanted(output, request)]
        return inputs

    def build(self, id: str, inputs: Inputs) -> Any:
        request = service_pb2.ModelInferRequest(model_name=self.model, id=id)
        for name in inputs.keys() - self._stand_ins:
            add_input(request, name, tensors.INPUTS[name].datatype, self.inputs[name], inputs[name])
        stand_ins = {name: inputs[name][0] for name in inputs.keys() & self._stand_ins}
        values = {k: v if type(v) is bool else v.decode() for k, v in stand_ins.items()}
        set_parameters(request, values)
        return request

    def _generation(self, request: Generate) -> Inputs:
        inputs: Inputs = {}
        if isinstance(prompt := request.prompts[0], str):
            self._put(inputs, tensors.TEXT_INPUT, [prompt.encode()], "take text")
        elif isinstance(prompt, list):
            self._put(inputs, tensors.INPUT_TOKEN_IDS, prompt, "take token ids")
        elif prompt.parse:
            raise self._lacks(tensors.CARRIER, "parse tool calls and reasoning")
        else:
            messages = [msgspec.json.encode(prompt.messages)]
            self._put(inputs, tensors.MESSAGES, messages, "take chat messages")
        if request.images:
            images = [base64.b64encode(image) for image in request.images]
            self._put(inputs, tensors.IMAGE, images, "take pictures")
        for field in (tensors.LOGPROBS, tensors.PROMPT_LOGPROBS):
            if field in request.sampling and field not in self.outputs:
                raise self._lacks(field, f"return {field}")
        if tensors.SAMPLING_PARAMETERS in self.inputs or request.sampling != {"max_tokens": None}:
            sampling = [self._sampling(request.sampling)]
            self._put(inputs, tensors.SAMPLING_PARAMETERS, sampling, "take sampling fields")
        if tensors.STREAM in self.inputs:
            inputs[tensors.STREAM] = [request.stream]
        if tensors.EXCLUDE_INPUT_IN_OUTPUT in self.inputs:
            inputs[tensors.EXCLUDE_INPUT_IN_OUTPUT] = [True]
        return inputs

    def _embedding(self, request: Embed) -> Inputs:
        inputs: Inputs = {}
        pooling = {} if request.dimensions is None else {"dimensions": [request.dimensions]}
        body: dict[str, Any] = {"input": request.prompts[0], "pooling_params": pooling}
        ours = request.sampling | {"prompt_name": request.prompt_name}
        ours["priority"] = ours.get("priority") or None
        for field, value in ours.items():
            if value is not None and self.is_ensemble:
                body[field] = value
            elif value:  # NVIDIA's backend would skip the key
                raise self._lacks(tensors.CARRIER, f"embed with {field}")
        self._put(inputs, tensors.EMBEDDING_REQUEST, [msgspec.json.encode(body)], "embed")
        return inputs

    def _sampling(self, sampling: dict[str, Any]) -> bytes:
        """The fields in the form that both NVIDIA's backend and ours accept."""
        fields = dict(sampling)
        if fields.get("max_tokens", 0) is None:
            fields["max_tokens"] = UNCAPPED
        if "structured_outputs" in fields:
            fields["structured_outputs"] = msgspec.json.encode(
                fields["structured_outputs"]
            ).decode()
        if fields.get("lora_name") == "" and not self.is_ensemble:
            del fields["lora_name"]  # NVIDIA's backend has no default adapter to turn off
        return msgspec.json.encode(fields)

    def _put(self, inputs: Inputs, name: str, values: list[Any], action: str) -> None:
        if name not in self.inputs:
            raise self._lacks(name, action)
        inputs[name] = values

    def _lacks(self, tensor: str, action: str) -> FailedPreconditionError:
        return FailedPreconditionError(
            f"{self.model!r} cannot {action}: it has no {tensor!r} tensor. "
            "Call a model that runs directly on the triton-vllm backend"
        )


def _is_wanted(output: str, request: Generate | Embed) -> bool:
    if isinstance(request, Embed):
        return output == tensors.NUM_INPUT_TOKENS
    if output in (tensors.LOGPROBS, tensors.CUMULATIVE_LOGPROB):
        return "logprobs" in request.sampling
    return output != tensors.PROMPT_LOGPROBS or "prompt_logprobs" in request.sampling

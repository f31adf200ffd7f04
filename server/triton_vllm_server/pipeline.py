"""For the authors of pipelines in Python: calls to other models, on the caller's behalf.

    class TritonPythonModel(Pipeline):
        def answer(self, call):
            vector = call.ask("embedder", embedding_request={"input": call.text})
            return call.stream("vllm_model", text_input=..., **call.settings)

Each step then takes that caller's turn, keeps to its cached prefixes, stops when it leaves, and
counts toward its usage.
"""

from __future__ import annotations  # Triton leaves its classes out while it completes a config

import contextlib
import json
import os
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Final

import msgspec
import triton_python_backend_utils as pb_utils

from triton_vllm_protocol import tensors
from triton_vllm_protocol.carrier import VERSION
from triton_vllm_protocol.control import Abort, Control, ModelStatus
from triton_vllm_protocol.errors import (
    InternalError,
    InvalidArgumentError,
    RequestCancelledError,
    ResourceExhaustedError,
    UnavailableError,
)
from triton_vllm_protocol.wire.failures import coded, wire_text
from triton_vllm_protocol.wire.intake import Inference
from triton_vllm_protocol.wire.ports import Tensors
from triton_vllm_server.backend.triton import model_config
from triton_vllm_server.backend.triton.exchange import TritonSender, read_inference
from triton_vllm_server.backend.triton.log import log_to_triton
from triton_vllm_server.backend.wire.outbox import Outbox
from triton_vllm_server.backend.wire.steps import call_step, connect_step
from triton_vllm_server.config.server_folder import ServerFolder, is_draining
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.offload.turns import ThreadTurns

_PASSED_ON: Final = (
    tensors.CALLER,
    tensors.BACKGROUND,
    tensors.CACHE_SCOPE,
    "traceparent",
    "tracestate",
)
_SETTINGS: Final = (tensors.STREAM, tensors.SAMPLING_PARAMETERS)
_STEP_OUTPUTS: Final = (tensors.FINISH_REASON, tensors.NUM_INPUT_TOKENS, tensors.NUM_OUTPUT_TOKENS)
_BUSY_CALLERS: Final = 8
_LISTS: Final = (tensors.INPUT_TOKEN_IDS, tensors.IMAGE)
_decode_control: Final[Callable[[bytes], Control]] = msgspec.json.Decoder(Control).decode


class PipelineCall:
    """One request to the pipeline. One that is made with no argument is nobody's."""

    def __init__(self, request: Inference | None = None) -> None:
        request = request or Inference("", {}, "", set())
        given = json.loads(request.parameters or "{}")
        # An ensemble passes these on as parameters.
        stand_ins = {name: _elements(given[name]) for name in tensors.STAND_INS if name in given}
        self.inputs: Tensors = {**stand_ins, **request.inputs}
        self.caller = str(given.get(tensors.CALLER, ""))
        self._id = request.id
        self._parameters = json.dumps({name: given[name] for name in _PASSED_ON if name in given})
        self._steps: set[socket.socket] = set()
        self._is_aborted = False
        self._input_tokens = self._untold_output_tokens = 0

    @property
    def text(self) -> str:
        return str(self.inputs[tensors.TEXT_INPUT][0].decode())

    @property
    def settings(self) -> dict[str, Any]:
        """The caller's `stream` and `sampling_parameters`, for the step that writes the answer."""
        return {name: self.inputs[name][0] for name in _SETTINGS if name in self.inputs}

    def ask(self, model: str, **inputs: Any) -> str:
        """A step's whole `text_output`."""
        return b"".join(
            each[tensors.TEXT_OUTPUT][0] for each in self.stream(model, **inputs)
        ).decode()

    def stream(self, model: str, **inputs: Any) -> Iterator[Tensors]:
        """Each response of a step. An input is a flag, a float, a text, bytes, or goes as JSON."""
        usual = {tensors.EXCLUDE_INPUT_IN_OUTPUT, *(tensors.RETURN_FLAGS[n] for n in _STEP_OUTPUTS)}
        inputs = dict.fromkeys(usual, True) | inputs
        elements = {n: e if n in _LISTS else _elements(e) for n, e in inputs.items()}
        if unknown := elements.keys() - tensors.INPUTS.keys():
            raise InternalError(f"the pipeline gives {model!r} the unknown input {min(unknown)!r}")
        request = Inference(
            self._id, elements, self._parameters, {tensors.TEXT_OUTPUT, *_STEP_OUTPUTS}
        )
        with connect_step(ServerFolder.of(os.getppid()), model) as step:
            self._steps.add(step)
            try:
                self._stop_if_aborted()
                for place, outputs in enumerate(call_step(step, request)):
                    self._input_tokens += 0 if place else outputs[tensors.NUM_INPUT_TOKENS][0]
                    self._untold_output_tokens += sum(outputs[tensors.NUM_OUTPUT_TOKENS])
                    yield outputs
            except UnavailableError:
                self._stop_if_aborted()
                raise
            finally:
                self._steps.remove(step)

    def abort(self) -> None:
        """From any thread."""
        self._is_aborted = True
        for step in self._steps.copy():
            with contextlib.suppress(OSError):
                step.shutdown(socket.SHUT_RDWR)

    def with_usage(self, outputs: Tensors) -> Tensors:
        """A response, with the tokens of all steps so far."""
        first, *others = outputs.get(tensors.NUM_OUTPUT_TOKENS, [0])
        first, self._untold_output_tokens = max(first, self._untold_output_tokens - sum(others)), 0
        counts = {
            tensors.NUM_INPUT_TOKENS: [self._input_tokens],
            tensors.NUM_OUTPUT_TOKENS: [first, *others],
        }
        return outputs | counts

    def _stop_if_aborted(self) -> None:
        if self._is_aborted:
            raise RequestCancelledError("the request was aborted")


class Pipeline:
    """Triton's `TritonPythonModel`, with `answer` left to write. It takes one instance."""

    threads = 32
    """Each caller's requests that are answered at once, so that vLLM can batch their steps."""

    def answer(self, call: PipelineCall) -> Iterable[Tensors]:
        raise NotImplementedError("a pipeline needs an answer method")

    @staticmethod
    def auto_complete_config(config: pb_utils.ModelConfig) -> pb_utils.ModelConfig:
        inputs = (tensors.TEXT_INPUT, *_SETTINGS, tensors.ABORT_TOKEN, tensors.CONTROL)
        outputs = (tensors.TEXT_OUTPUT, *_STEP_OUTPUTS, tensors.CONTROL_REPLY)
        model_config.complete(config, inputs, outputs)
        return config

    def initialize(self, args: dict[str, str]) -> None:
        log_to_triton(name := args["model_name"])
        self._name, self._pool = name, ThreadPoolExecutor(_BUSY_CALLERS * self.threads)
        self._turns = ThreadTurns(self._pool.submit, self.threads)
        self._open: set[PipelineCall] = set()
        self._outbox = Outbox(Settings.final_flag_delay)
        self._outbox.errors_are_final = True  # it may be a step of an ensemble

    def execute(self, requests: list[pb_utils.InferenceRequest]) -> None:
        for request in requests:
            key = self._outbox.open(TritonSender(request), counted=False)
            try:
                self._take(key, PipelineCall(read_inference(request)))
            except (msgspec.DecodeError, ValueError, IndexError) as error:
                self._outbox.close(
                    key, str(InvalidArgumentError(f"the request is malformed: {error}"))
                )

    def finalize(self) -> None:
        for call in self._open.copy():
            call.abort()
        while self._open:  # those that wait for their turn still need the pool
            time.sleep(0.01)
        self._pool.shutdown()
        self._outbox.stop()

    def _take(self, key: int, call: PipelineCall) -> None:
        if tensors.CONTROL in call.inputs:
            reply = self._obey(_decode_control(call.inputs[tensors.CONTROL][0]))
            self._outbox.send(key, {tensors.CONTROL_REPLY: _elements(reply)})
            self._outbox.close(key)
        elif len(self._open) >= (limit := Settings.max_num_queued_reqs):
            full = ResourceExhaustedError(f"the pipeline has {limit} requests; try again later")
            self._outbox.close(key, str(full))
        else:
            self._open.add(call)
            self._outbox.on_cancel(key, call.abort)
            self._turns.submit(call.caller, partial(self._respond, key, call))

    def _obey(self, order: Control) -> object:
        if isinstance(order, Abort):
            tokens = {token.encode() for token in order.tokens}
            for call in self._open.copy():
                if not tokens.isdisjoint(call.inputs.get(tensors.ABORT_TOKEN, ())):
                    call.abort()
            return {}
        state = "draining" if is_draining() else "serving"
        model: Any = {"name": self._name, "task": "generate", "source": "", "context_length": 0}
        return ModelStatus(**model, state=state, open_requests=len(self._open), protocol=VERSION)

    def _respond(self, key: int, call: PipelineCall) -> None:
        try:
            for outputs in self.answer(call):
                self._outbox.send(key, call.with_usage(outputs))
        except Exception as error:
            self._outbox.close(key, wire_text(coded(error)))
        else:
            self._outbox.close(key)
        finally:
            call.abort()  # any step that `answer` has left open
            self._open.remove(call)


def _elements(value: Any) -> list[Any]:
    if isinstance(value, bool | float | bytes):
        return [value]
    return [value.encode() if isinstance(value, str) else msgspec.json.encode(value)]

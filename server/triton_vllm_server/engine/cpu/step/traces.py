"""Traces each part of a model that will be a program. The weights need not have loaded."""

import inspect
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention, MMEncoderAttention
from vllm.model_executor.models.interfaces import SupportsMultiModal

from triton_vllm_server.engine.cpu.kernels import program
from triton_vllm_server.engine.cpu.kernels.given import given
from triton_vllm_server.engine.cpu.step.layers import PROBES, recorder_of
from triton_vllm_server.engine.cpu.step.tracing import ROWS, NotPlanned, Trace, Value


class Traces:
    """Raises `NotPlanned`."""

    def __init__(self, model: Any, config: Any) -> None:
        self.names = {layer: name for name, layer in model.named_modules()}
        self._model, self._config, self._all = model, config, list[Trace]()
        self.body = self._new()
        """From tokens to hidden states."""
        self.head = self._new() if config.runner_type == "generate" else None
        """From hidden states to logits."""
        self.crossing = self._new() if config.is_encoder_decoder else None
        """From an encoder's output to the keys and values of the decoder's cross attention."""
        self.encoder = self._new() if config.is_encoder_decoder else None
        self.encoder_layers: Any = None

        self.body.run(model, recorder_of, self._forward)
        if self.head:
            hidden = self.head.add((ROWS, self.body.result.width), None)
            self.head.run(model, recorder_of, lambda: model.compute_logits(hidden))
        if self.encoder:
            self.encoder.run(model, recorder_of, self._encode)
        self.layers = list(dict.fromkeys(layer for each in self._all for layer in each.layers))
        self.cached = [each for each in self.body.layers if isinstance(each, Attention)]
        kinds = {each.attn_type == "encoder_only" for each in self.cached}
        if len(kinds) != 1:
            raise NotPlanned("its layers differ in which tokens they attend to")
        [self.is_encoder] = kinds

    def _new(self) -> Trace:
        self._all.append(Trace(self._config.dtype))
        return self._all[-1]

    def _given(self, trace: Trace) -> Value:
        return trace.add((ROWS, self._config.get_hidden_size()), lambda _, out: [given(out)])

    def _forward(self) -> Any:
        model, fields = self._model, {"input_ids": program.TOKEN, "positions": program.POSITION}
        if "token_type_ids" in inspect.signature(model.forward).parameters:
            fields["token_type_ids"] = program.SEGMENT
        inputs: dict[str, Any] = {name: torch.tensor(PROBES[each]) for name, each in fields.items()}
        if self.crossing:
            inputs["encoder_outputs"] = [self._given(self.crossing)]
        elif self._config.is_multimodal_model:
            if type(model).embed_input_ids is not SupportsMultiModal.embed_input_ids:
                raise NotPlanned("its own way to join pictures and text")
            text = model.embed_input_ids(inputs["input_ids"])
            joined = text.then(lambda _, out, x: [given(out, x)])
            inputs |= {"input_ids": None, "inputs_embeds": joined}
        return model(**inputs)

    def _encode(self) -> Value:
        assert self.encoder
        lists = (each for each in self._model.modules() if isinstance(each, torch.nn.ModuleList))
        [self.encoder_layers] = [
            each for each in lists if any(isinstance(m, MMEncoderAttention) for m in each.modules())
        ]
        value = self._given(self.encoder)
        for layer in self.encoder_layers:
            value = layer(value)
        return value

"""Runs a model's encoder on pictures and sound, and gives its rows to the step."""

from typing import Any

import numpy as np
import torch
from vllm.multimodal.utils import group_and_batch_mm_kwargs

from triton_vllm_server.engine.cpu.kernels.memory import address_of
from triton_vllm_server.engine.cpu.kernels.program import SEQUENCE
from triton_vllm_server.engine.cpu.step.plan import Plan
from triton_vllm_server.engine.cpu.step.requests import Request
from triton_vllm_server.engine.cpu.step.weights import as_floats


class Media:
    def __init__(self, plan: Plan, model: Any) -> None:
        self._plan, self._model = plan, model
        self._encoded: dict[str, Any] = {}  # until the scheduler frees them
        if stack := plan.encoder_layers:
            del stack[1:]
            stack[0] = _EncoderLayers(plan)

    def prepare(self, step: Any, requests: dict[str, Request]) -> None:
        for identifier in step.free_encoder_mm_hashes:
            self._encoded.pop(identifier, None)
        for id, places in step.scheduled_encoder_inputs.items():
            for feature in (requests[id].media[place] for place in places):
                if self._plan.crossing:
                    self._fill_cross_cache(requests[id], self._encode(feature))
                elif feature.data is not None:
                    self._encoded[feature.identifier] = self._encode(feature)
        for request in map(
            requests.__getitem__, step.num_scheduled_tokens if self._encoded else ()
        ):
            if request.media and request.computed < request.prompt_length:
                self._place(request)

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def _encode(self, feature: Any) -> Any:
        [(_, _, inputs)] = group_and_batch_mm_kwargs([(feature.modality, feature.data)])
        [rows] = self._model.embed_multimodal(**inputs)
        return as_floats(rows)

    def _place(self, request: Request) -> None:
        for feature in request.media:
            if (rows := self._encoded.get(feature.identifier)) is not None:
                mask, first = feature.mm_position.is_embed, feature.mm_position.offset
                places = np.arange(len(rows)) if mask is None else np.flatnonzero(mask.numpy())
                request.given[first + places] = _addresses(rows)

    def _fill_cross_cache(self, request: Request, rows: Any) -> None:
        assert self._plan.crossing
        heard = SEQUENCE(given=_addresses(rows), blocks=request.blocks)
        self._plan.crossing.run(np.array([[heard.address, 0, len(rows)]]))
        request.record.fields["encoded_length"] = len(rows)


class _EncoderLayers(torch.nn.Module):  # type: ignore[misc]
    """Stands in for all the layers of an encoder, whose first steps stay PyTorch's."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan = plan

    def forward(self, sequences: Any) -> Any:
        outputs = torch.empty(sequences.shape)
        for rows, output in zip(as_floats(sequences), outputs.numpy(), strict=True):
            sequence = SEQUENCE(given=_addresses(rows))
            self._plan.encoder.run(np.array([[sequence.address, 0, len(rows)]]))
            output[:] = self._plan.encoded[: len(rows)]
        return outputs.to(sequences.dtype)


def _addresses(rows: Any) -> Any:
    return address_of(rows) + rows.strides[0] * np.arange(len(rows))

"""Triton's `config.pbtxt`: what the backend adds to it, and what it reads from it."""

from __future__ import annotations  # Triton binds most of pb_utils only after the import

from collections.abc import Iterable
from typing import Any

import triton_python_backend_utils as pb_utils

from triton_vllm_protocol.tensors import INPUTS, OUTPUTS, TensorSpec
from triton_vllm_server.config.repository import TritonConfig


def complete(
    config: pb_utils.ModelConfig, inputs: Iterable[str] = INPUTS, outputs: Iterable[str] = OUTPUTS
) -> None:
    """Declare our tensors over any of the same name, so that an older, full config still loads."""
    fields = config.as_dict()
    if complaint := _refusal_of(fields):
        raise pb_utils.TritonModelException(complaint)
    fields["input"] = _merged(
        fields["input"], {name: INPUTS[name] for name in inputs}, optional=True
    )
    fields["output"] = _merged(fields["output"], {name: OUTPUTS[name] for name in outputs})
    config.set_max_batch_size(0)
    config.set_model_transaction_policy({"decoupled": True})


def _refusal_of(fields: dict[str, Any]) -> str:
    lines = [name for name in ("max_batch_size", "sequence_batching") if fields.get(name)]
    if lines and "dynamic_batching" in fields:
        lines.append("dynamic_batching")
    if lines:
        return (
            f"config.pbtxt: remove {' and '.join(lines)}. vLLM batches requests itself, token by "
            "token, and max_num_seqs in model.json is its limit"
        )
    if fields.get("model_transaction_policy", {}).get("decoupled") is False:
        return "config.pbtxt: remove model_transaction_policy. The model is always decoupled"
    return ""


def _merged(
    declared: list[dict[str, Any]], ours: dict[str, TensorSpec], **extra: bool
) -> list[dict[str, Any]]:
    tensors = [tensor for tensor in declared if tensor["name"] not in ours]
    for name, spec in ours.items():
        datatype = "TYPE_STRING" if spec.datatype == "BYTES" else f"TYPE_{spec.datatype}"
        tensors.append({"name": name, "data_type": datatype, "dims": [spec.length], **extra})
    return tensors


def reports_metrics(config: TritonConfig) -> bool:
    """On, unless the config turns it off by the parameter that NVIDIA's backend reads."""
    return config.parameter("REPORT_CUSTOM_METRICS").lower() not in ("false", "no", "0")

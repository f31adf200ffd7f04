"""Triton's `config.pbtxt`: what the backend adds to it, and what it reads from it."""

from __future__ import annotations  # Triton binds most of pb_utils only after the import

import json
import os
import re
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from triton_vllm_protocol.tensors import INPUTS, OUTPUTS, TensorSpec
from triton_vllm_server.engine.interface import Placement


def complete(config: pb_utils.ModelConfig) -> None:
    """Declare our tensors over any of the same name, so that an older, full config still loads."""
    fields = config.as_dict()
    fields["input"] = _merged(fields["input"], INPUTS, optional=True)
    fields["output"] = _merged(fields["output"], OUTPUTS)
    config.set_max_batch_size(0)
    config.set_model_transaction_policy({"decoupled": True})


def _merged(
    declared: list[dict[str, Any]], ours: dict[str, TensorSpec], **extra: bool
) -> list[dict[str, Any]]:
    tensors = [tensor for tensor in declared if tensor["name"] not in ours]
    for name, spec in ours.items():
        datatype = "TYPE_STRING" if spec.datatype == "BYTES" else f"TYPE_{spec.datatype}"
        tensors.append({"name": name, "data_type": datatype, "dims": [spec.length], **extra})
    return tensors


def placement_of(args: dict[str, str], folder: Path) -> Placement:
    """`args` is what Triton passes to `initialize`."""
    instances = sum(
        group["count"] * (len(group["gpus"]) if group["kind"] == "KIND_GPU" else 1)
        for group in json.loads(args["model_config"])["instance_group"]
    )
    repository = folder.parent.parent
    models = {path.parent.parent for path in repository.glob("*/*/model.json")}
    return Placement(
        gpu=int(args["model_instance_device_id"]) if args["model_instance_kind"] == "GPU" else None,
        instances=instances,
        memory_share=1 / max(len(models), 1) / instances,
    )


def is_ensemble_step(name: str, folder: Path) -> bool:
    step = re.compile(rf"""model_name\s*:\s*["']{re.escape(name)}["']""")
    configs = folder.parent.parent.glob("*/config.pbtxt")
    readable = (path for path in configs if os.access(path, os.R_OK))
    return any(step.search(path.read_text(errors="replace")) for path in readable)


def reports_metrics(args: dict[str, str]) -> bool:
    """On, unless the config turns it off by the parameter that NVIDIA's backend reads."""
    parameter = json.loads(args["model_config"])["parameters"].get("REPORT_CUSTOM_METRICS", {})
    return parameter.get("string_value", "").lower() not in ("false", "no", "0")

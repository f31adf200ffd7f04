"""Works out a model's tasks from its configuration, so that a sleeping model has them too."""

from collections.abc import Collection
from typing import Any, Final

from triton_vllm_server.config.settings import SettingsError

_IN_VLLM: Final = {"rerank": "classify", "transcribe": "transcription", "pool": "token_classify"}


def tasks_of(model: Any) -> tuple[str, ...]:
    """The main one comes first."""
    if model.runner_type != "pooling":
        info, _ = model.registry.inspect_model_cls(model.architectures, model)
        if info.supports_transcription_only:
            return ("transcribe",)
        return ("generate", "transcribe") if info.supports_transcription else ("generate",)
    head = model.architecture if model.convert_type == "none" else model.convert_type
    if head.endswith("ForTokenClassification"):
        return ("pool",)
    if head != "classify" and not head.endswith("Classification"):
        return ("embed", "pool")
    return (
        ("rerank", "classify", "pool") if model.hf_config.num_labels == 1 else ("classify", "pool")
    )


def check_loaded(task: str, supported: Collection[str]) -> None:
    if _IN_VLLM.get(task, task) not in supported:
        raise SettingsError(f"this model can only {', '.join(supported)}, which is not served")

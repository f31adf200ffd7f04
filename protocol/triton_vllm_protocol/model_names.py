"""The names that a request's `model` may hold, and the model and adapter behind each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from triton_vllm_protocol.control import ModelStatus


def full_name(model: str, adapter: str | None) -> str:
    return model if adapter is None else f"{model}:{adapter}"


@dataclass(frozen=True)
class Target:
    name: str  # what replies call it
    status: ModelStatus
    lora: str | None = None
    listed: bool = True

    @property
    def full_name(self) -> str:
        return full_name(self.status.name, self.lora)

    @property
    def address(self) -> dict[str, Any]:
        """The SDK arguments that reach it."""
        uploaded = {"awaits_adapter": True} if self.lora in self.status.uploads else {}
        return {"model": self.status.name, "lora": self.lora, **uploaded}


def _own_name(status: ModelStatus) -> Target:
    """Another backend's model that takes text is not offered, but whoever names it may call it."""
    return Target(status.name, status, listed=status.task != "other")


def name_targets(models: Sequence[ModelStatus]) -> dict[str, Target]:
    """A model's name outranks an adapter's, and that a model's `root`.

    `MODEL:ADAPTER` always works, and is listed where the bare name could mean several things.
    """
    targets = {status.name: _own_name(status) for status in models}
    models = [status for status in models if not status.is_alias]
    adapters = [
        (status, adapter)
        for status in models
        for adapter in dict.fromkeys(status.adapters + status.broken_adapters)
    ]
    uses = Counter([*targets, *(adapter for _, adapter in adapters)])
    for status, adapter in adapters:
        works, unique = adapter not in status.broken_adapters, uses[adapter] == 1
        name = full_name(status.name, adapter)
        targets.setdefault(name, Target(name, status, adapter, works and not unique))
        if unique:
            targets[adapter] = Target(adapter, status, adapter, works)
    uses.update(status.source for status in models)
    for status in models:
        if status.source and uses[status.source] == 1:
            targets.setdefault(status.source, Target(status.source, status, listed=False))
    return targets

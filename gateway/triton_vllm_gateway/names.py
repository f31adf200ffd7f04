"""What admins have added to the server's own names: aliases, and uploaded adapters."""

import random
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from triton_vllm_protocol.control import ModelStatus
from triton_vllm_protocol.model_names import Target
from triton_vllm_protocol.uploads import ON_TRIAL


class Alias(NamedTuple):
    name: str
    targets: dict[str, int]  # and their weights. None is itself taken for an alias
    fallbacks: list[str]
    deployment: str = ""

    def meanings(self, served: Mapping[str, Target]) -> list[Target]:
        """The heaviest first, and the fallbacks last."""
        names = [*sorted(self.targets, key=lambda name: -self.targets[name]), *self.fallbacks]
        return [served[name] for name in names if name in served]

    def choose(self, served: Mapping[str, Target], fingerprint: str | None) -> list[Target]:
        """In the order to try them. With a `fingerprint`, even "", it is always the same one."""
        if fingerprint is not None:
            every = self.meanings(served)
            return ([t for t in every if t.status.fingerprint(t.lora) == fingerprint] or every)[:1]
        shares = {name: weight for name, weight in self.targets.items() if name in served}
        drawn = random.choices([*shares], [*shares.values()]) if shares else []
        order = (served[name] for name in (*drawn, *self.fallbacks) if name in served)
        return sorted(order, key=lambda target: not target.status.healthy)


class Uploaded(NamedTuple):
    model: str
    name: str
    version: str | None  # None once it is removed
    deployment: str


def with_uploads(status: ModelStatus, uploads: Iterable[Uploaded]) -> ModelStatus:
    """As the model will be once its replicas have caught up with the database."""
    own = {each.name: each.version for each in uploads if each.model == status.name}
    removed = {name for name in status.uploads if not own.get(name, True)}
    status = with_only(status, lambda name: not (name.startswith(ON_TRIAL) or name in removed))
    current = {name: version for name, version in own.items() if version}
    adapters = {*status.adapters, *current}.difference(status.broken_adapters)
    return replace(status, adapters=tuple(sorted(adapters)), uploads=status.uploads | current)


def with_only(status: ModelStatus, keeps: Callable[[str], bool]) -> ModelStatus:
    """`keeps` is asked of each adapter, and of "" for the base model."""

    def kept(by_adapter: dict[str, str]) -> dict[str, str]:
        return {name: each for name, each in by_adapter.items() if keeps(name)}

    return replace(
        status,
        adapters=tuple(filter(keeps, status.adapters)),
        broken_adapters=tuple(filter(keeps, status.broken_adapters)),
        adapter_faults=kept(status.adapter_faults),
        fingerprints=kept(status.fingerprints),
        uploads=kept(status.uploads),
    )

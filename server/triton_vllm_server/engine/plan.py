"""`llm-server --plan`: each engine's memory, from the configurations alone."""

import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Final, NamedTuple

from vllm.engine.arg_utils import AsyncEngineArgs

from triton_vllm_server.config.adapter_files import on_its_base_model
from triton_vllm_server.config.placement import instances_of
from triton_vllm_server.config.planner import Allotment, Demand, allot
from triton_vllm_server.config.settings import SettingsError
from triton_vllm_server.engine.arguments import build_arguments
from triton_vllm_server.engine.memory import demand_of

_HEADER: Final = ("Model", "On", "Weights", "Work", "Cache", "Total", "Context", "Full contexts")


class _Engine(NamedTuple):
    name: str
    context: int
    demand: Demand


def print_plan(repository: str, gpu_bytes: int) -> int:
    logging.disable(logging.WARNING)
    try:
        engines = list(_engines(Path(repository), gpu_bytes))
    except SettingsError as error:
        print(error, file=sys.stderr)
        return 1
    plans = [allot(e.demand, [o.demand for o in engines if o is not e]) for e in engines]
    rows = [_HEADER, *map(_row, engines, plans)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print("Sizes are estimates, in GiB on each device.")
    faults = list(_faults(engines, plans))
    print(*faults, sep="\n", end="\n" * bool(faults), file=sys.stderr)
    return int(bool(faults))


def _engines(repository: Path, gpu_bytes: int) -> Iterator[_Engine]:
    for name, settings, placement in instances_of(repository):
        try:
            settings = on_its_base_model(settings)
            args, room = build_arguments(settings, placement, gpu_bytes)
            model = AsyncEngineArgs.from_cli_args(args).create_model_config()
        except (SettingsError, ValueError, OSError) as error:
            raise SettingsError(f"{name}: {error}") from None
        yield _Engine(name, model.max_model_len, demand_of(model, args, room, settings.weight_bits))


def _row(engine: _Engine, plan: Allotment) -> tuple[str, ...]:
    demand = engine.demand
    sizes = (f"{each / 2**30:.2f}" for each in (demand.weights, demand.work, plan.cache, plan.size))
    contexts = f"{plan.cache / max(demand.one_context, 1):,.1f}"
    return (engine.name, ", ".join(plan.devices), *sizes, f"{engine.context:,}", contexts)


def _faults(engines: list[_Engine], plans: list[Allotment]) -> Iterator[str]:
    pairs = list(zip(engines, plans, strict=True))
    for engine, plan in pairs:
        awake = [p for e, p in pairs if e is engine or not e.demand.room.on_demand]
        taken = max(sum(p.size for p in awake if device in p.devices) for device in plan.devices)
        if taken > plan.room:
            yield (
                f"{engine.name} does not fit: with the models that stay awake it takes "
                f"{taken / 2**30:.2f} GiB of {plan.room / 2**30:.2f}."
            )
        elif plan.cache < engine.demand.one_context:
            yield f"{engine.name} has no room for one context: lower its max_model_len."

"""The engine on vLLM. Only this package imports vLLM, whose internals move with every release."""

from triton_vllm_server.backend.engine import Engine, Placement
from triton_vllm_server.backend.settings import Settings
from triton_vllm_server.backend.stats import Stats
from triton_vllm_server.backend.vllm_engine.environment import prepare_process


def create_engine(settings: Settings, placement: Placement, stats: Stats) -> Engine:
    prepare_process(placement)
    # Late: the environment must be ready first, and Triton's auto-complete needs no vLLM.
    from triton_vllm_server.backend.vllm_engine.engine import VllmEngine

    return VllmEngine(settings, placement, stats)

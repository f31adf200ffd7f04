"""Builds the engine, without importing vLLM before it must."""

from triton_vllm_server.config.placement import Placement
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.environment import prepare_process
from triton_vllm_server.engine.interface import Engine
from triton_vllm_server.engine.stats import Stats


def create_engine(settings: Settings, placement: Placement, stats: Stats) -> Engine:
    prepare_process(placement)
    # Late: the environment must be ready first, and Triton's auto-complete needs no vLLM.
    from triton_vllm_server.engine.vllm_engine import VllmEngine

    return VllmEngine(settings, placement, stats)

"""What the loader and the CPU's step both know of an unpacked checkpoint."""

from enum import IntEnum
from typing import Any, Final

LOAD_FORMAT: Final = "triton_vllm_unpacked"
STORED: Final = "triton_vllm_stored"
"""A key of the model's configuration, in place of `quantization_config`."""


class Grid(IntEnum):
    """What holds each 32 weights of a row. Each can stand in for those before it."""

    SYMMETRIC_4 = 1
    AFFINE_4 = 2
    BITS_8 = 3
    NONE = 4


def on_grid(tensor: Any, grid: Grid) -> Any:
    setattr(tensor, STORED, grid)
    return tensor


def grid_of(tensor: Any) -> Grid:
    return getattr(tensor, STORED, Grid.NONE)


def stored_quantization(model: Any) -> dict[str, Any]:
    """`model` is vLLM's `ModelConfig`. Empty for a checkpoint that vLLM reads itself."""
    return getattr(model.hf_config, STORED, None) or {}

"""What the processor can do. `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` stand in for another."""

import ctypes
from typing import Final

from numba import config
from numba.core.codegen import get_host_cpu_features

_FEATURES: Final = set((config.CPU_FEATURES or get_host_cpu_features()).split(","))
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


def _has(*names: str) -> bool:
    return all(f"+{name}" in _FEATURES for name in names)


IS_SUPPORTED: Final = _has("avx2", "fma", "f16c")
HAS_AVX512: Final = _has("avx512f", "avx512bw", "avx512dq", "avx512vl")
HAS_BFLOAT16: Final = HAS_AVX512 and _has("avx512bf16")
HAS_VNNI: Final = _has("avx512vnni") if HAS_AVX512 else _has("avxvnni")
HAS_AMX: Final = (
    HAS_BFLOAT16
    and _has("amx-tile", "amx-bf16")
    # Linux gives a process the tile registers only on request, and a sandbox may refuse.
    and ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA) == 0
)
IS_AMD: Final = _has("sse4a")

LANES: Final = 16 if HAS_AVX512 else 8
"""The floats in a vector."""
PANEL: Final = 2 * LANES
"""The outputs that a product computes together."""

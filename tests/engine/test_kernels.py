"""The CPU's kernels against PyTorch, for each kind of processor."""

import json
from pathlib import Path

import pytest

from tests.support.runtime import run_script

AVX2 = {"avx": "avx", "avx2": "avx2", "fma": "fma", "f16c": "f16c"}
AVX512 = AVX2 | {f"avx512{part}": f"avx512{part}" for part in ("f", "bw", "dq", "vl")}
VNNI = AVX512 | {"avx512vnni": "avx512_vnni"}
BFLOAT16 = VNNI | {"avx512bf16": "avx512_bf16"}
PROCESSORS = {  # LLVM's and Linux's names of their features, and an instruction that shows the path
    "avx2": (AVX2, "vpmaddubsw"),
    "avx-vnni": (AVX2 | {"avxvnni": "avx_vnni"}, "{vex}"),
    "avx512": (AVX512, "vpmaddubsw"),
    "vnni": (VNNI, "vpdpbusd"),
    "bfloat16": (BFLOAT16, "vdpbf16ps"),
    "amx": (BFLOAT16 | {"amx-tile": "amx_tile", "amx-bf16": "amx_bf16"}, "tdpbf16ps"),
}


@pytest.mark.parametrize("name", PROCESSORS)
def test_each_path_is_right_or_where_it_cannot_run_compiles(name, tmp_path):
    features, instruction = PROCESSORS[name]
    enabled = ",".join(f"+{each}" for each in [*features, *["evex512"] * ("avx512f" in features)])
    settings = {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": enabled}
    if set(features.values()) <= set(Path("/proc/cpuinfo").read_text().split()):
        report = json.loads(run_script("kernel_properties.py", **settings)[-1])
        assert report["failures"] == {}
        assert report["lanes"] == (16 if "avx512f" in features else 8)
    else:
        code = run_script("compile_kernels.py", name, TRITON_VLLM_CACHE=str(tmp_path), **settings)
        assert any(instruction in line for line in code)


def test_the_amx_path_is_right_by_intels_manual():
    report = json.loads(run_script("kernel_properties.py", "emulated-amx")[-1])
    assert report["amx"] and report["failures"] == {}

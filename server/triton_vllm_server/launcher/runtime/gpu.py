"""Whether the private GPU runtime, a CUDA 13 build of vLLM, can run on this machine."""

import ctypes
import os
import shutil
from typing import Any

from triton_vllm_server.launcher.console import LaunchError, say
from triton_vllm_server.launcher.runtime.interpreter import Interpreter
from triton_vllm_server.launcher.runtime.locks import Device

_OLDEST_CUDA = 13_000  # as the driver counts: 1000 for a major version, 10 for a minor one
_OLDEST_CAPABILITY = (7, 5)
_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
_NO_DEVICE, _STUB_LIBRARY = 100, 34  # CUDA_ERROR_*


def choose_device(asked: Device | None, python: Interpreter, *, only_build: bool = False) -> Device:
    if asked == "cpu":
        return "cpu"
    problems = _driver_problems()
    if problems is None:
        if asked is None or only_build:  # an image is built without the GPU that will run it
            return asked or "cpu"
        problems = ["No GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES."]
    problems += _compiler_problems(python)
    if not problems:
        return "gpu"
    report = "\n  ".join(["the GPU runtime cannot run here:", *problems])
    if asked:
        raise LaunchError(f"{report}\nMend that, or pass --device cpu.")
    say(f"{report}\nUsing the CPU instead. With --device gpu, this is an error.")
    return "cpu"


def environment(device: Device) -> dict[str, str]:
    if device == "cpu":  # or vLLM, torch and Triton would each find the GPU for themselves
        return {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    sampler = "VLLM_USE_FLASHINFER_SAMPLER"  # it compiles with nvcc, and vLLM's own does not
    return {sampler: os.environ.get(sampler, "0")}


def _driver_problems() -> list[str] | None:
    """None if there is no GPU. Unlike nvidia-smi, the driver heeds CUDA_VISIBLE_DEVICES."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    if status := driver.cuInit(0):
        broken = f"NVIDIA's driver fails with CUDA error {status}. Check nvidia-smi, or reboot."
        return None if status in (_NO_DEVICE, _STUB_LIBRARY) else [broken]
    problems = []
    if (cuda := _query(driver.cuDriverGetVersion)) < _OLDEST_CUDA:
        problems.append(
            f"NVIDIA's driver supports CUDA {cuda // 1000}.{cuda % 1000 // 10}, not 13. Install "
            "driver 580 or later, or name an environment with a vLLM for it in --runtime."
        )
    for index in range(_query(driver.cuDeviceGetCount)):
        device = _query(driver.cuDeviceGet, index)
        major, minor = (
            _query(driver.cuDeviceGetAttribute, each, device) for each in _CAPABILITY_ATTRIBUTES
        )
        if (major, minor) < _OLDEST_CAPABILITY:
            problems.append(
                f"GPU {index} has compute capability {major}.{minor}, below 7.5. "
                "Name only newer GPUs in CUDA_VISIBLE_DEVICES."
            )
    return problems


def _query(function: Any, *arguments: int) -> int:
    result = ctypes.pointer(ctypes.c_int())
    function(result, *arguments)
    return result.contents.value


def _compiler_problems(python: Interpreter) -> list[str]:
    """vLLM compiles a launcher for each kernel on first use, as an extension of Python."""
    problems = []
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        problems.append(
            f"There is no C compiler ({' or '.join(compilers)}). Run `apt install gcc`, or set CC."
        )
    if not os.path.exists(header := os.path.join(python.include, "Python.h")):
        problems.append(f"{header} is missing. Run `apt install python{python.version}-dev`.")
    return problems

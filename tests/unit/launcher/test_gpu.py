"""The checks before the GPU runtime, against a stand-in for NVIDIA's driver library."""

import ctypes
from dataclasses import dataclass
from pathlib import Path

import msgspec
import pytest

from triton_vllm_server.launcher.command import triton_environment
from triton_vllm_server.launcher.console import LaunchError
from triton_vllm_server.launcher.options import parse
from triton_vllm_server.launcher.runtime import choose
from triton_vllm_server.launcher.runtime.interpreter import find_base_python
from triton_vllm_server.launcher.workspace import Workspace


@dataclass
class Driver:
    cuda: int = 13_000
    capabilities: tuple = ((9, 0), (7, 5))
    status: int = 0

    def cuInit(self, flags):
        return self.status

    def cuDriverGetVersion(self, result):
        result[0] = self.cuda

    def cuDeviceGetCount(self, result):
        result[0] = len(self.capabilities)

    def cuDeviceGet(self, result, ordinal):
        result[0] = ordinal

    def cuDeviceGetAttribute(self, result, attribute, device):
        result[0] = self.capabilities[device][attribute - 75]


@pytest.fixture(scope="module")
def python():
    return find_base_python()


@pytest.fixture
def start(python, tmp_path, monkeypatch):
    """Gives the build that would be installed, and the environment of its Triton."""
    (tmp_path / "gcc").touch(mode=0o755)  # and no nvcc
    (tmp_path / "Python.h").touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("CC", "TRITON_VLLM_RUNTIME", "VLLM_USE_FLASHINFER_SAMPLER"):
        monkeypatch.delenv(name, raising=False)
    base = msgspec.structs.replace(python, include=str(tmp_path))
    monkeypatch.setattr(choose, "find_base_python", lambda: base)
    monkeypatch.setattr(choose, "ensure_built", lambda spec: Path(spec.device))
    monkeypatch.setattr(
        choose, "_embedded", lambda built: choose.Runtime(built, built, built, True)
    )

    def start(driver, *flags):
        monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
        runtime = choose.choose_runtime(options := parse(flags))
        return runtime.python.name, triton_environment(options, runtime, Workspace(tmp_path))

    return start


def test_a_good_machine_gets_the_gpu_and_needs_no_nvcc(start, capsys, monkeypatch):
    build, environment = start(Driver())
    assert (build, environment["VLLM_USE_FLASHINFER_SAMPLER"]) == ("gpu", "0")
    assert not capsys.readouterr().err
    monkeypatch.setenv("VLLM_USE_FLASHINFER_SAMPLER", "1")
    assert start(Driver())[1]["VLLM_USE_FLASHINFER_SAMPLER"] == "1"


@pytest.mark.parametrize(
    ("driver", "missing", "message"),
    [
        (Driver(cuda=12_080), None, "CUDA 12.8, not 13. Install driver 580"),
        (Driver(capabilities=((8, 0), (7, 0))), None, "GPU 1 has compute capability 7.0"),
        (Driver(status=803), None, "CUDA error 803"),
        (Driver(), "gcc", "apt install gcc"),
        (Driver(), "Python.h", "Python.h is missing. Run `apt install python3"),
    ],
)
def test_a_shortfall_is_named_and_the_cpu_takes_over(
    start, tmp_path, capsys, driver, missing, message
):
    if missing:
        (tmp_path / missing).unlink()
    for flags in (["--device=gpu"], ["--device=gpu", "--setup"]):
        with pytest.raises(LaunchError, match=message):
            start(driver, *flags)
    build, environment = start(driver)
    said = capsys.readouterr().err
    assert build == "cpu" and message in said and "Using the CPU" in said
    assert (environment["CUDA_VISIBLE_DEVICES"], environment["VLLM_TARGET_DEVICE"]) == ("", "cpu")


def test_without_a_gpu_its_runtime_can_be_built_but_not_used(start, capsys):
    none = Driver(status=100)
    assert start(none)[0] == "cpu"
    assert start(none, "--setup", "--device=gpu")[0] == "gpu"
    assert not capsys.readouterr().err
    with pytest.raises(LaunchError, match="No GPU is visible"):
        start(none, "--device=gpu")


def test_a_wheel_is_used_only_on_the_device_that_it_was_built_for(start, tmp_path):
    cpu, cuda = tmp_path / "vllm-0.32.0+cpu-a.whl", tmp_path / "vllm-0.32.0-a.whl"
    cpu.touch(), cuda.touch()
    assert start(Driver(), f"--vllm-wheel={cpu}")[0] == "cpu"
    with pytest.raises(LaunchError, match="driver 580"):
        start(Driver(cuda=12_080), f"--vllm-wheel={cuda}")

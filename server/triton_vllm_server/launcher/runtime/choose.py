"""Choose the runtime: the one named, else one that is installed, else the private one."""

import hashlib
import os
import shutil
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from triton_vllm_server.launcher.console import LaunchError
from triton_vllm_server.launcher.options import Options
from triton_vllm_server.launcher.runtime import embedded, gpu, machine
from triton_vllm_server.launcher.runtime.build import RuntimeSpec, check_wheel, ensure_built
from triton_vllm_server.launcher.runtime.interpreter import Interpreter, describe, find_base_python

_IMAGE_TRITON = "/opt/tritonserver/bin/tritonserver"


@dataclass(frozen=True)
class Runtime:
    python: Path
    tritonserver: Path
    backends: Path
    embedded: bool  # the old Triton from nvidia-pytriton, not an installed one
    environment: dict[str, str] = field(default_factory=dict)


def choose_runtime(options: Options) -> Runtime:
    if options.runtime:
        return _named(options.runtime)
    if options.vllm_wheel is None and (triton := _installed_triton()):
        for candidate in (sys.executable, shutil.which("python3")):
            python = describe(candidate) if candidate else None
            if python and "vllm" in python.packages:
                return _installed(python, triton)
    return _private(options)


def _private(options: Options) -> Runtime:
    machine.check_platform()
    base, device, wheel = find_base_python(), options.device, options.vllm_wheel
    if wheel:
        check_wheel(wheel)
        device = device or ("cpu" if "cpu" in wheel.name else "gpu")
    device = gpu.choose_device(device, base, only_build=options.setup)
    runtime = _embedded(ensure_built(RuntimeSpec.locked(device, base, wheel)))
    return replace(runtime, environment=gpu.environment(device))


def _named(path: Path) -> Runtime:
    python = describe(path / "bin" / "python" if path.is_dir() else path)
    if python is None:
        raise LaunchError(
            f"the runtime {path} is neither a Python nor an environment with bin/python.\n"
            "Correct --runtime or TRITON_VLLM_RUNTIME, or leave both out to have one built."
        )
    if "vllm" not in python.packages:
        raise LaunchError(f"the runtime {path} has no vLLM.\nInstall vllm in it.")
    if "pytriton" in python.packages:
        machine.check_platform()
        return _embedded(python)
    if triton := _installed_triton():
        return _installed(python, triton)
    raise LaunchError(
        f"the runtime {path} has no Triton, and no tritonserver is on PATH.\n"
        "Install nvidia-pytriton==0.7.0 and 'numpy<2' in it."
    )


def _installed_triton() -> Path | None:
    """A tritonserver in NVIDIA's layout, with the Python backend beside its `bin`."""
    for candidate in (shutil.which("tritonserver"), _IMAGE_TRITON):
        triton = Path(candidate).resolve() if candidate else None
        if triton and triton.exists() and (triton.parent.parent / "backends" / "python").is_dir():
            return triton
    return None


def _installed(python: Interpreter, triton: Path) -> Runtime:
    backends = triton.parent.parent / "backends"
    return Runtime(Path(python.executable), triton, backends, embedded=False)


def _embedded(python: Interpreter) -> Runtime:
    root = Path(python.prefix)
    may_add_files = python.prefix != python.base_prefix and os.access(root / "bin", os.W_OK)
    if not may_add_files and not embedded.is_prepared(python, root):
        digest = hashlib.sha256(os.fsencode(python.executable)).hexdigest()[:12]
        root = machine.cache_folder() / "wrappers" / digest
    embedded.prepare(python, root)
    return Runtime(
        Path(python.executable), root / embedded.WRAPPER, root / embedded.BACKENDS, embedded=True
    )

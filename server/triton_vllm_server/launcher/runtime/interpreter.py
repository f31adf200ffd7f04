"""Ask a Python about itself, and find one that Triton's stub can embed."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
from uv import find_uv_bin

from triton_vllm_server.launcher.console import LaunchError
from triton_vllm_server.launcher.runtime.locks import PYTHON_VERSIONS

_DESCRIBE = """
import ctypes, importlib.util, json, os, sys, sysconfig

def package(name):
    spec = importlib.util.find_spec(name)
    return spec and spec.origin and os.path.dirname(spec.origin)

version = "%d.%d" % sys.version_info[:2]
folders = [sysconfig.get_config_var("LIBDIR") or "", os.path.join(sys.base_prefix, "lib")]
folders.append(os.path.join(folders[0], sysconfig.get_config_var("MULTIARCH") or ""))
libraries = [os.path.join(folder, "libpython%s.so.1.0" % version) for folder in folders]
print(json.dumps({
    "executable": sys.executable,
    "version": version,
    "prefix": sys.prefix,
    "base_prefix": sys.base_prefix,
    "libpython": next(filter(os.path.exists, libraries), None),
    "include": sysconfig.get_config_var("INCLUDEPY"),
    "packages": {name: package(name) for name in ("vllm", "pytriton") if package(name)},
}))
"""


class Interpreter(msgspec.Struct, frozen=True):
    executable: str
    version: str
    prefix: str
    base_prefix: str
    libpython: str | None
    include: str  # where Python.h belongs
    packages: dict[str, str]  # the folders of vllm and pytriton, where installed


def describe(python: str | Path) -> Interpreter | None:
    """Nothing, if `python` is not a working Python."""
    try:
        answer = subprocess.run(
            [python, "-I", "-c", _DESCRIBE],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=60,
        )
        return msgspec.json.decode(answer.stdout, type=Interpreter)
    except (OSError, subprocess.TimeoutExpired, msgspec.DecodeError):
        return None


def find_base_python() -> Interpreter:
    """The launcher's own Python if it will do, else another that is already installed."""
    without_library = None
    for candidate in _candidates():
        python = describe(candidate)
        if python and python.version in PYTHON_VERSIONS:
            if python.libpython:
                return python
            without_library = without_library or python
    if without_library:
        raise missing_libpython(without_library)
    raise LaunchError(
        f"the runtime needs Python {' or '.join(sorted(PYTHON_VERSIONS))}, and neither was found.\n"
        f"Install one with your package manager, or run: {find_uv_bin()} python install 3.12"
    )


def missing_libpython(python: Interpreter) -> LaunchError:
    return LaunchError(
        f"Triton needs libpython{python.version}.so.1.0, which {python.executable} lacks.\n"
        f"On Debian or Ubuntu run `apt install libpython{python.version}`; with pyenv, build "
        f"Python with --enable-shared; or run: {find_uv_bin()} python install {python.version}"
    )


def _candidates() -> Iterator[str]:
    yield sys.executable
    for version in PYTHON_VERSIONS:
        for folder in os.get_exec_path():
            if found := shutil.which(f"python{version}", path=folder):
                yield found
        managed = subprocess.run(
            [find_uv_bin(), "python", "find", "--managed-python", "--no-project", version],
            capture_output=True,
            text=True,
        )
        if managed.returncode == 0:
            yield managed.stdout.strip()

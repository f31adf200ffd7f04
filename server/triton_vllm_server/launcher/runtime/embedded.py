"""Make the `tritonserver` inside NVIDIA's `nvidia-pytriton` wheel run with no further setting."""

import os
import shlex
import shutil
from pathlib import Path

from triton_vllm_server.launcher.console import LaunchError
from triton_vllm_server.launcher.runtime.interpreter import Interpreter, missing_libpython
from triton_vllm_server.launcher.runtime.machine import exclusively

WRAPPER = "bin/tritonserver"
BACKENDS = "libexec/triton-backends"
ADMINISTRATION = ("shared-memory", "model-repository", "logging", "trace")
OWN_DEFAULTS_VARIABLE = "TRITON_VLLM_NVIDIA_DEFAULTS"
_STUB = "triton_python_backend_stub"

_SCRIPT = """#!/bin/sh
# Written by llm-server. Triton's Python stub embeds the first Python on PATH.
export PATH={bin}:"$PATH"
export LD_LIBRARY_PATH={libraries}"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"
# This Triton lacks later security fixes, so it is private and closed unless flags say otherwise.
if [ -z "${own_defaults}" ]; then
    given=" $* "
    closed={administration}
    case $given in *" --model-control-mode"[=\\ ]explicit*) closed={but_repository} ;; esac
    # No client can send a key with a line break in it.
    key="admin-key=$(od -An -N8 -tx8 /dev/urandom | tr -d ' ')
."
    for flag in --grpc-address=127.0.0.1 --http-address=127.0.0.1 \\
        "--grpc-restricted-protocol=$closed:$key" "--http-restricted-api=$closed:$key"; do
        case $given in *" ${{flag%%=*}}"[=\\ ]*) ;; *) set -- "$flag" "$@" ;; esac
    done
    # The metrics follow the HTTP address, or bind every interface where that port is off.
    case $given in *" --http-address"[=\\ ]*) ;; *) set -- --metrics-address=127.0.0.1 "$@" ;; esac
fi
exec {tritonserver} --backend-directory={backends} "$@"
"""

# The stub ignores Python's variables, and would leave __pycache__ in the user's repository.
_HONOUR_BYTECODE_SETTING = (
    "import os, sys; sys.dont_write_bytecode |= bool(os.environ.get('PYTHONDONTWRITEBYTECODE'))\n"
)


def is_prepared(python: Interpreter, root: Path) -> bool:
    wrapper = root / WRAPPER
    return wrapper.exists() and wrapper.read_bytes() == _script(python, root).encode()


def prepare(python: Interpreter, root: Path) -> None:
    """Write `WRAPPER` and `BACKENDS` under `root`, unless they are there and up to date."""
    script, package = _script(python, root), Path(python.packages["pytriton"])
    triton = package / "tritonserver"
    stub = triton / "python_backend_stubs" / python.version / _STUB
    if not stub.exists():
        raise LaunchError(
            f"nvidia-pytriton in {python.prefix} has no stub for Python {python.version}.\n"
            "Make that environment with Python 3.11 or 3.12 and nvidia-pytriton 0.7.0."
        )
    wrapper, backend = root / WRAPPER, root / BACKENDS / "python"
    if is_prepared(python, root):
        return
    with exclusively(backend.parent / ".lock"):
        if is_prepared(python, root):
            return
        shutil.copytree(
            triton / "backends" / "python", backend, copy_function=_replace, dirs_exist_ok=True
        )
        _replace(str(stub), str(backend / _STUB))
        if root == Path(python.prefix):
            (package.parent / "triton_stub_bytecode.pth").write_text(_HONOUR_BYTECODE_SETTING)
        # The wrapper comes last and at once, so that its presence vouches for the rest.
        draft = backend.parent / ".tritonserver"
        draft.write_text(script)
        draft.chmod(0o755)
        wrapper.parent.mkdir(exist_ok=True)
        draft.replace(wrapper)


def _script(python: Interpreter, root: Path) -> str:
    if python.libpython is None:
        raise missing_libpython(python)
    package = Path(python.packages["pytriton"])
    libraries = [Path(python.libpython).parent, package.parent / "nvidia_pytriton.libs"]
    return _SCRIPT.format(
        bin=shlex.quote(os.path.dirname(python.executable)),
        libraries=shlex.quote(os.pathsep.join(map(str, libraries))),
        tritonserver=shlex.quote(str(package / "tritonserver" / "bin" / "tritonserver")),
        backends=shlex.quote(str(root / BACKENDS)),
        own_defaults=OWN_DEFAULTS_VARIABLE,
        administration=",".join(ADMINISTRATION),
        but_repository=",".join(api for api in ADMINISTRATION if api != "model-repository"),
    )


def _replace(source: str, target: str) -> None:
    """Never in place, since a server from before an upgrade may be running that file."""
    os.chmod(draft := shutil.copyfile(source, f"{target}.new"), 0o755)
    os.replace(draft, target)

"""Triton's entry point. The code is in the triton-vllm package; the settings, in model.json."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

# llm-server names its own copy of the backend, because Triton's stub ignores PYTHONPATH.
if launchers_copy := os.environ.get("TRITON_VLLM_BACKEND_PATH"):
    sys.path.insert(0, launchers_copy)
elif find_spec("triton_vllm_server") is None:
    for folder in Path(__file__).resolve().parents:
        if (folder / "server" / "triton_vllm_server").is_dir():
            sys.path[:0] = [str(folder / "server"), str(folder / "protocol")]
            break
    else:
        raise ImportError(
            "triton-vllm is not installed in Triton's Python. In a checkout of it, run: "
            f"{sys.executable} -m pip install --no-deps ."
        )

from triton_vllm_server.backend.model import TritonPythonModel  # noqa: F401

"""Other people's programs, each in a cached environment of its own."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from filelock import FileLock
from uv import find_uv_bin

from tests.support.runtime import CACHE, content_key, runtime_python
from tests.support.waiting import wait_until

QUIET = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
}


def ask_runtime(expression):
    line = [runtime_python(), "-c", f"import importlib.metadata, site; print({expression})"]
    return subprocess.run(line, capture_output=True, text=True, check=True).stdout.strip()


def install(*requirements, on_runtime=()):
    """Return the environment's `bin`. With `on_runtime`, those packages are added without their
    dependencies, which the server's runtime supplies, to spare a second torch."""
    folder = CACHE / "programs" / content_key(requirements, on_runtime, runtime_python())
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / "complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            uv = [find_uv_bin(), "--quiet"]
            subprocess.run([*uv, "venv", "--python", runtime_python(), folder], check=True)
            pip = [*uv, "pip", "install", "--python", folder / "bin" / "python"]
            subprocess.run([*pip, *requirements], check=True)
            if on_runtime:
                subprocess.run([*pip, "--no-deps", *on_runtime], check=True)
                (packages,) = folder.glob("lib/*/site-packages")
                (packages / "runtime.pth").write_text(ask_runtime("site.getsitepackages()[0]"))
            (folder / "complete").touch()
    return folder / "bin"


def run(*line, cwd, env=None):
    result = subprocess.run(
        list(map(str, line)),
        cwd=cwd,
        env=os.environ | QUIET | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-6000:]
    return result.stdout


@contextmanager
def serving(*line, ready_url, cwd, env=None):
    """Run a server in a process group of its own, from when `ready_url` gives any answer."""
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            list(map(str, line)),
            cwd=cwd,
            env=os.environ | QUIET | (env or {}),
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

        def answers():
            assert process.poll() is None, Path(log.name).read_text()[-6000:]
            with suppress(httpx.TransportError):
                return httpx.get(ready_url, trust_env=False, verify=False)
            return None

        try:
            wait_until(answers, f"{ready_url} to answer", 900)
            yield
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def libraries():
    """A Python with the libraries that people train with."""
    pinned = ("peft==0.22.0", "accelerate==1.16.0", "sentence-transformers==6.3.0")
    return install("scikit-learn", "numpy<2", on_runtime=pinned) / "python"

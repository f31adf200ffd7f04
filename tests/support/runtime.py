"""Where the commands, the server's runtime and the tests' cache are."""

import functools
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import platformdirs

ROOT = Path(__file__).resolve().parents[2]
SCRIPTS = Path(__file__).with_name("scripts")
CACHE = platformdirs.user_cache_path("triton-vllm-tests")


def command(name):
    """The path of `llm-server`, `llm-client` or `llm-gateway` in this environment."""
    return str(Path(sys.executable).with_name(name))


@functools.cache
def runtime_python():
    """The Python with vLLM and transformers. The launcher chooses it, so its settings apply."""
    setup = [command("llm-server"), "--setup"]
    printed = subprocess.run(setup, stdout=subprocess.PIPE, text=True, check=True).stdout
    return printed.splitlines()[-1]


def run_script(name, *arguments, **environment):
    """One of `SCRIPTS` in the runtime, with the server's code. Gives the lines that it prints."""
    environment["PYTHONPATH"] = f"{ROOT / 'server'}:{ROOT / 'protocol'}"
    line = [runtime_python(), SCRIPTS / name, *arguments]
    return subprocess.check_output(line, env=os.environ | environment, text=True).splitlines()


def content_key(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]

"""The backend's code in another environment's Python."""

import os
import subprocess
from pathlib import Path

from tests.support.runtime import ROOT
from tests.support.weights import tiny_weights


def run_in(python, *arguments, **variables):
    environment = os.environ | {"PYTHONPATH": f"{ROOT}/server:{ROOT}/protocol", **variables}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # the installs leave compiling to first use
    line = [python, "-P", *arguments]
    return subprocess.run(line, env=environment, capture_output=True, text=True)


def check_without_a_device(python):
    script = Path(__file__).with_name("without_a_device.py")
    done = run_in(python, script, tiny_weights(), VLLM_TARGET_DEVICE="cpu")
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout

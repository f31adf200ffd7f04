"""Weights kept in 16 bits on a CPU. The contract tests cover whole models against transformers."""

import json
import os
import subprocess

from tests.support.runtime import ROOT, SCRIPTS, runtime_python


def test_only_weights_that_lose_nothing_are_packed_and_all_keep_float32_precision():
    env = os.environ | {"PYTHONPATH": f"{ROOT / 'server'}:{ROOT / 'protocol'}"}
    printed = subprocess.check_output([runtime_python(), SCRIPTS / "multiply.py"], env=env)
    report = json.loads(printed.splitlines()[-1])
    assert [name for name, each in report.items() if each["packed"]] == ["bfloat16", "float16"]
    assert max(each["error"] for each in report.values()) < 1e-6

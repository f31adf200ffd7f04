"""`make test-gpu`, as far as it goes without a card."""

import os
import subprocess
import sys

from tests import gpu


def python(*arguments):
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    line = [sys.executable, "-m", *arguments]
    return subprocess.run(line, cwd=gpu.ROOT, env=hidden, capture_output=True, text=True)


def test_without_a_gpu_it_says_so_and_fails():
    done = python("tests.gpu")
    assert (
        done.returncode == 1 and "needs a GPU" in done.stderr and "No GPU is visible" in done.stderr
    )


def test_the_tests_that_it_names_are_there():
    done = python(
        "pytest", "--collect-only", *(name for each in gpu.TESTS.values() for name in each)
    )
    assert done.returncode == 0, done.stdout


def test_one_failed_step_shows_in_the_report_and_the_status(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "choose_device", lambda *_: "gpu")
    monkeypatch.setattr(gpu, "RESULTS", tmp_path)
    monkeypatch.setattr(gpu, "TESTS", {"Good": ["--version"], "Bad": ["tests/missing.py"]})
    monkeypatch.setattr(gpu, "RACE", ["--help"])
    assert gpu.main() == "See results/gpu.log."
    report = (tmp_path / "gpu.md").read_text()
    assert "| Good | passed |" in report and "| Bad | **failed** |" in report

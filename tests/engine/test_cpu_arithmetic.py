"""The CPU worker's own arithmetic. The contract tests cover whole models against transformers."""

import json
import os
import subprocess

import pytest

from tests.support.runtime import ROOT, SCRIPTS, runtime_python


@pytest.fixture(scope="module")
def report():
    env = os.environ | {"PYTHONPATH": f"{ROOT / 'server'}:{ROOT / 'protocol'}"}
    printed = subprocess.check_output([runtime_python(), SCRIPTS / "cpu_arithmetic.py"], env=env)
    return json.loads(printed.splitlines()[-1])


def test_only_weights_that_lose_nothing_are_packed_and_all_keep_float32_precision(report):
    matrices = report["16 bits"]
    assert [name for name, each in matrices.items() if each["packed"]] == ["bfloat16", "float16"]
    assert max(each["error"] for each in matrices.values()) < 1e-6


def test_in_8_bits_no_token_is_blurred_by_its_outliers_or_its_neighbours(report):
    assert all(0 < error < 0.03 for error in report["8 bits"].values())


def test_top_p_keeps_what_vllms_sort_keeps_and_seldom_sorts(report):
    nuclei = report["nuclei"]
    assert nuclei["differing"] == 0
    assert 0 < nuclei["sorted"] < nuclei["rows"] / 3


def test_each_row_gets_its_own_adapter_in_every_part_of_a_fused_layer(report):
    assert max(report["adapters"]) < 1e-6

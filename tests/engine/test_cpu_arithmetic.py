"""Our patches of vLLM's own CPU step, which runs the models that have no plan."""

import json

import pytest

from tests.support.runtime import run_script


@pytest.fixture(scope="module")
def report():
    return json.loads(run_script("cpu_arithmetic.py")[-1])


def test_top_p_keeps_what_vllms_sort_keeps_and_seldom_sorts(report):
    nuclei = report["nuclei"]
    assert nuclei["differing"] == 0
    assert 0 < nuclei["sorted"] < nuclei["rows"] / 3


def test_each_row_gets_its_own_adapter_in_every_part_of_a_fused_layer(report):
    assert max(report["adapters"]) < 1e-6

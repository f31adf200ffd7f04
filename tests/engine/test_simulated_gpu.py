"""Fairness on our real scheduler, with a simulated clock. No time here is measured."""

import json

import pytest

from tests.support.runtime import run_script
from tests.support.weights import tiny_weights


@pytest.mark.extended
def test_many_callers_get_one_callers_throughput_in_short_steps():
    lines = run_script("simulated_gpu.py", tiny_weights(), OMP_NUM_THREADS="1")
    loads = json.loads(next(each for each in lines if each.startswith("{")))["loads"]
    assert len(loads) == 4
    for name, found in loads.items():
        assert found["share"] >= 0.95, name
        assert found["longest_step"] < (0.4 if "70B" in name else 0.19), (
            name
        )  # alone: 0.47 and 0.21

import math
import random

import pytest

from triton_vllm_client.batch.scoring.chance import holm, mcnemar, wilson_interval
from triton_vllm_client.batch.scoring.report import report_of


@pytest.mark.parametrize("seed", range(20))
def test_mcnemars_test_is_the_binomial_one(seed):
    gained, lost = random.Random(seed).choices(range(40), k=2)
    count = gained + lost
    as_uneven = (
        math.comb(count, k) for k in range(count + 1) if abs(2 * k - count) >= abs(gained - lost)
    )
    assert mcnemar(gained, lost) == pytest.approx(sum(as_uneven) / 2**count)


def test_published_values():
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe, 1998
    assert wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])


def test_adapters_are_compared_row_by_row():
    said = ["ba"] * 9 + ["ab"] + ["aa"] * 10
    rows = ([[("label", "a", given)] for given in each] for each in said)
    [match] = report_of(rows, ["", "tuned"]).comparisons
    assert (match.adapter, match.against, match.gained, match.lost) == ("tuned", None, 9, 1)
    assert (match.difference, match.p_value, match.could_be_chance) == (
        0.4,
        pytest.approx(22 / 1024),
        False,
    )

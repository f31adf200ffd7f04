"""Which inputs share a request of the core."""

import itertools
import random

import pytest

from triton_vllm_server.engine.bundles import Input, bundles


@pytest.mark.parametrize("seed", range(20))
def test_a_bundle_is_as_full_as_its_limit_and_its_parameters_allow(seed):
    draw, kinds = random.Random(seed), (object(), object())
    prompts = [{"prompt_token_ids": [n] * draw.choice([0, 1, 5, 9, 20, 21])} for n in range(80)]
    inputs = [Input(each, kinds[draw.random() < 0.1], None) for each in prompts]

    def may_share(some):
        lengths = [len(each.token_ids) for each in some]
        return all(lengths) and sum(lengths) <= 20 and len({id(e.params) for e in some}) == 1

    found = list(bundles(inputs, 20))
    assert [each for bundle in found for each in bundle] == inputs
    assert all(len(bundle) == 1 or may_share(bundle) for bundle in found)
    assert not any(may_share([*one, other[0]]) for one, other in itertools.pairwise(found))
    assert list(bundles(inputs, 0)) == [[each] for each in inputs]

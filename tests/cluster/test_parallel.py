"""One model split by vLLM's own parallelism gives transformers' text."""

from pathlib import Path

import pytest

from tests.cluster.nodes import HEAD, MAX_TOKENS, PROMPTS, run_isolated
from tests.deploy.tools import run
from tests.support.runtime import runtime_python
from tests.support.weights import tiny_weights

pytestmark = pytest.mark.extended


def expected_texts(reference, model="tiny"):
    return [reference.text(prompt, MAX_TOKENS, model=model) for prompt in PROMPTS]


def test_tensor_parallel(reference):
    expected = expected_texts(reference)
    served = run_isolated({"tensor_parallel_size": 2})
    assert served == {"texts": expected, "workers": [2], "exposed": []}


def test_pipeline_parallel(reference, tmp_path):
    weights = tmp_path / "two-layers"
    run(runtime_python(), Path(__file__).with_name("second_layer.py"), tiny_weights(), weights)
    expected = expected_texts(reference, weights)
    assert expected != expected_texts(reference), "a skipped stage would go unnoticed"

    served = run_isolated({"model": str(weights), "pipeline_parallel_size": 2})
    assert served == {"texts": expected, "workers": [2], "exposed": []}


def test_two_nodes(reference):
    expected = expected_texts(reference)
    served = run_isolated({"tensor_parallel_size": 2, "nnodes": 2, "master_addr": HEAD})

    assert served["texts"] == expected
    assert served["workers"] == [1, 1]
    # At every step the second node sends at least its share of a hidden state of 64 floats.
    assert served["received"] > MAX_TOKENS * 32 * 4

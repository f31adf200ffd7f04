"""Fixtures for every test. Private servers come from `tests.support.server`."""

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")

from tests.support.reference import Reference  # noqa: E402
from tests.support.stack import open_stack  # noqa: E402

# The same examples on every run, and no verdict that depends on how busy the machine is.
settings.register_profile(
    "repeatable", derandomize=True, deadline=None, database=None, suppress_health_check=["too_slow"]
)
settings.load_profile("repeatable")


@pytest.fixture(scope="session")
def stack():
    """Real Triton and vLLM with the models `vllm_model`, `tiny`, `embedder` and `vision`."""
    with open_stack() as running:
        yield running


@pytest.fixture(scope="session")
def reference():
    with Reference() as answers:
        yield answers

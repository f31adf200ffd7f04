import pytest


@pytest.fixture(scope="session")
def public_models():
    """These tests need no model, and so no runtime to download one."""

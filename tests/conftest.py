"""Fixtures for every test. Private servers come from `tests.support.server`."""

import os
import signal

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support", "tests.engine.streams")

from tests.support.hub import go_offline  # noqa: E402
from tests.support.postgres import Postgres  # noqa: E402
from tests.support.reference import Reference  # noqa: E402
from tests.support.stack import open_stack  # noqa: E402

# The same examples on every run, and no verdict that depends on how busy the machine is.
settings.register_profile(
    "repeatable", derandomize=True, deadline=None, database=None, suppress_health_check=["too_slow"]
)
settings.load_profile("repeatable")

# Beside other tests, the threads of a script or a peer would mostly spin for each other.
os.environ.setdefault("GOMP_SPINCOUNT", "5000")

# A background job ignores Ctrl-C and nohup a hang-up, and the commands under test would too.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests stay on one worker, and so do all the files that need the one stack."""
    sharing = {item.path for item in items if "stack" in item.fixturenames}
    for item in items:
        group = "stack" if item.path in sharing else f"{item.path.parent.name}-{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session", autouse=True)
def public_models():
    go_offline()


@pytest.fixture(scope="session")
def stack():
    """Real Triton and vLLM with the models in `tests.support.stack`."""
    with open_stack() as running:
        yield running


@pytest.fixture(scope="session")
def reference():
    with Reference() as answers:
        yield answers


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as running:
        yield running


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.extended)])
def database(request, tmp_path):
    """A value for `--database`, with nothing in it yet."""
    if request.param == "sqlite":
        return str(tmp_path / "gateway.db")
    return request.getfixturevalue("postgres").new_database()

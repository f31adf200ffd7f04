from contextlib import AsyncExitStack

import pytest

from tests.support.keys import add_key, bearer
from tests.unit.gateway.fakes import InProcess
from triton_vllm_gateway import app
from triton_vllm_gateway.batches import lines as batch_routes
from triton_vllm_gateway.batches import run as batch_run


@pytest.fixture
async def start(database, monkeypatch):
    """Starts a gateway on `database`, with its chores going on and its waits cut short."""
    monkeypatch.setattr(app, "CHORE_SECONDS", 0.05)
    monkeypatch.setattr(app, "SWEEP_SECONDS", 0.1)
    monkeypatch.setattr(batch_run, "SAVE_SECONDS", 0.02)
    monkeypatch.setattr(batch_routes, "RETRY_SECONDS", 0.01)

    async def start(*flags, sdk=None):
        gateway = InProcess("--database", database, *flags, sdk=sdk)
        own = await running.enter_async_context(AsyncExitStack())
        own.callback(gateway.database.close)
        await own.enter_async_context(gateway.gateway.running())
        gateway.stop = own.aclose
        return gateway

    async with AsyncExitStack() as running:
        yield start


@pytest.fixture
def new_key(database):
    """Adds a key, and returns the header that shows it."""
    return lambda name, *flags: bearer(add_key(database, name, *flags))

import pytest

from tests.support.models import scripted
from tests.unit.backend.harness import Backend
from triton_vllm_server.backend import instance
from triton_vllm_server.backend.lifecycle import adapters, budget, supervisor, watchdog
from triton_vllm_server.backend.wire import outbox


@pytest.fixture(autouse=True)
def quick_clocks(monkeypatch):
    monkeypatch.setattr(instance, "HOUSEKEEPING_SECONDS", 0.01)
    monkeypatch.setattr(instance, "SURVEY_SECONDS", 0.01)
    monkeypatch.setattr(outbox, "_ROUND_SECONDS", 0.01)
    monkeypatch.setattr(adapters, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(budget, "POLL_SECONDS", 0.005)
    monkeypatch.setattr(budget, "SHORTEST_TURN", 0.05)
    monkeypatch.setattr(supervisor, "BACKOFF_SECONDS", 0.05)
    monkeypatch.setattr(supervisor, "IDLE_AFTER", 0.02)
    monkeypatch.setattr(watchdog, "TICK", 0.005)


@pytest.fixture
def repository(tmp_path):
    return tmp_path / "models"


@pytest.fixture
async def load(repository, monkeypatch):
    """Starts an instance of a scripted model. In the end, none may hold a request or a sender."""
    backends = []
    monkeypatch.setattr("triton_vllm_server.backend.lifecycle.budget.NEIGHBOURS_WAIT", 0.3)

    async def load(name="model", model=None, **settings):
        if not (repository / name).exists():
            (model or scripted(final_flag_delay=0, **settings)).write(repository / name)
        backends.append(backend := Backend(repository / name / "1"))
        try:
            await backend.instance.start()
        except BaseException:
            await backends.pop().instance.stop()
            raise
        return backend

    yield load
    try:
        for backend in backends:
            await backend.until_status(lambda now: not (now.open_requests or now.open_responses))
    finally:
        for backend in backends:
            await backend.instance.stop()

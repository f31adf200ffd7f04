import pytest

from tests.unit.batch.support import InProcess, MockClient


@pytest.fixture
def client(monkeypatch):
    mock = MockClient()
    monkeypatch.setattr("triton_vllm_client.batch.running.server.Client", mock)
    return mock


@pytest.fixture
def job(tmp_path, client, capfd, monkeypatch):
    folder = tmp_path / "job"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return InProcess(folder, capfd)

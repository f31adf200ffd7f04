import pytest

from tests.batch.support import Folder
from tests.support.server import Server, scripted


@pytest.fixture(scope="session")
def batch_server():
    models = {"vllm_model": scripted(["gamma", "delta"]), "narrow": scripted(max_num_queued_reqs=4)}
    with Server(models) as server:
        yield server


@pytest.fixture
def job(tmp_path, batch_server):
    batch_server.wait_until_serving()
    return Folder(tmp_path, batch_server.grpc)

import pytest

from tests.support.server import Server, scripted
from triton_vllm_client import Client
from triton_vllm_client._answer import Answer


@pytest.fixture
async def client(stack):
    async with Client(stack.grpc) as opened:
        yield opened


@pytest.fixture(scope="package")
def scripted_server():
    """For tests that leave it as they found it."""
    models = {
        "vllm_model": scripted(["gamma"], max_unread_bytes=16 << 20),
        "small": scripted(max_num_queued_reqs=4),
    }
    with Server(models) as server:
        yield server


@pytest.fixture
def hand_overs(monkeypatch):
    """Each point from which a stream was continued, to prove that a fault struck mid-stream."""
    points = []
    resume_point = Answer.resume_point
    resume_version = Answer.resume_version

    def record(answer, unread=()):
        points.append(resume_point(answer, unread)[0])
        return resume_version(answer)

    monkeypatch.setattr(Answer, "resume_version", record)
    return points

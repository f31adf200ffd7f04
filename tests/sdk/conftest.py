import pytest

from tests.support.server import Server, scripted
from triton_vllm_client import Client
from triton_vllm_client._request import PreparedRequest


@pytest.fixture
async def client(stack):
    async with Client(stack.grpc) as opened:
        yield opened


@pytest.fixture(scope="package")
def scripted_server():
    """For tests that leave it as they found it."""
    with Server({"vllm_model": scripted(["gamma"], max_unread_bytes=16 << 20)}) as server:
        yield server


@pytest.fixture
def hand_overs(monkeypatch):
    """Each point from which a stream was continued, to prove that a fault struck mid-stream."""
    points = []
    resume_from = PreparedRequest.resume_from

    def record(request, point, error):
        points.append(point)
        resume_from(request, point, error)

    monkeypatch.setattr(PreparedRequest, "resume_from", record)
    return points

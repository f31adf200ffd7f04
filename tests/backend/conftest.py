import pytest

from tests.support.plain import PlainClient


@pytest.fixture
async def client(stack):
    async with PlainClient(stack.grpc) as plain:
        yield plain
    assert not plain.strays

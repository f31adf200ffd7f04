import openai
import pytest

from tests.gateway.process import Gateway
from tests.support.plain import PlainClient
from triton_vllm_client import Client


@pytest.fixture(scope="package")
def gateway(stack):
    with Gateway(stack.grpc) as running:
        yield running


@pytest.fixture(scope="package")
def official(gateway):
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
async def sdk(stack):
    async with Client(stack.grpc) as client:
        yield client


@pytest.fixture
async def plain(stack):
    async with PlainClient(stack.grpc) as client:
        yield client

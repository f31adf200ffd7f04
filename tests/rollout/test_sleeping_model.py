"""The last release's SDK and gateway know no sleeping model, and must work with one."""

import subprocess

import pytest

from tests.gateway.process import Gateway
from tests.support.release import released
from tests.support.scripted_engine import answer
from tests.support.server import Server, scripted

pytestmark = pytest.mark.extended

PROGRAM = """
import asyncio, sys
from triton_vllm_client import Client

async def main():
    async with Client(sys.argv[1], model="for_sdk") as client:
        assert await client.is_healthy()
        print((await client.generate("a", max_tokens=3)).text, end="")

asyncio.run(main())
"""


def test_released_clients_take_it_for_healthy_and_wake_it():
    model = scripted(on_demand=True, load_seconds=1.5)
    with Server({"for_gateway": model, "for_sdk": model}) as server:
        with Gateway(server.grpc, command=released) as gateway:
            assert gateway.http.get("/health").status_code == 200
            assert len(gateway.http.get("/v1/models").json()["data"]) == 2
            assert server.status("for_gateway").state == "sleeping"
            reply = gateway.json("/generate", model="for_gateway", prompt="a")
            assert reply["text"] == answer("a", 16)
        assert server.status("for_sdk").state == "sleeping"
        line = [released("python"), "-P", "-c", PROGRAM, server.grpc]
        assert subprocess.check_output(line, text=True) == answer("a", 3)

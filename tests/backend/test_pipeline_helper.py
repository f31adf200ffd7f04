"""The helper for pipelines under a crowd, with the scripted engine inside real Triton."""

import asyncio
import random

import pytest

from tests.support.models import scripted
from tests.support.scripted_engine import answer
from tests.support.server import Model, Server
from triton_vllm_client import Client, DeadlineExceededError

RELAY = """
import os, sys

sys.path.append(os.environ["TRITON_VLLM_BACKEND_PATH"])
from triton_vllm_server.pipeline import Pipeline

class TritonPythonModel(Pipeline):
    def answer(self, call):
        late = {"timeout_seconds": 0.02} if call.text == "late" else {}
        return call.stream("vllm_model", text_input="!delay=0.01", **call.settings, **late)
"""
CONFIG = 'backend: "python"\ninstance_group [{ kind: KIND_CPU }]'


async def test_a_crowd_finishes_fails_and_leaves():
    async def caller(client, chance):
        for _ in range(8):
            whole = await client.generate("a", model="relay", max_tokens=2)
            assert whole.text == answer("!delay=0.01", 2)
            with pytest.raises(DeadlineExceededError):
                await client.generate("late", model="relay", max_tokens=9999)
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(chance.random() / 10):
                    async for _ in client.stream("a", model="relay", max_tokens=9999):
                        pass

    models = {"vllm_model": scripted(), "relay": Model(None, model_py=RELAY, config=CONFIG)}
    with Server(models) as server:
        server.wait_until_serving()
        async with Client(server.grpc) as client:
            await asyncio.gather(*(caller(client, random.Random(seed)) for seed in range(16)))
            await asyncio.to_thread(server.assert_idle, "vllm_model")

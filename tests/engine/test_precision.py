"""Less than float32, in real engines. `benchmarks.perplexity` measures it on a trained model."""

import numpy as np
import pytest

from tests.engine.streams import exchange
from tests.support.audio import ENGLISH
from tests.support.models import Model, tiny, vision
from tests.support.server import Server
from tests.support.weights import MINILM, WHISPER
from triton_vllm_client import Client
from triton_vllm_protocol.events import Vector
from triton_vllm_protocol.requests import Embed

PROMPT = "eight bits are enough for most of the weights of a small model"


@pytest.fixture(scope="module")
def server():
    models = {"int8": tiny(weight_bits=8), "int4": tiny(weight_bits=4), "vision": vision()}
    models |= {"embedder": Model({"model": MINILM}), "whisper": Model({"model": WHISPER})}
    with Server(models, env={"OMP_NUM_THREADS": "1"}) as running:
        yield running


@pytest.mark.parametrize(("model", "least", "most"), [("int8", 1e-5, 0.02), ("int4", 0.005, 0.1)])
async def test_scores_are_near_float32s_and_not_the_same(server, reference, model, least, most):
    async with Client(server.grpc, model=model) as client:
        answer = await client.generate(PROMPT, max_tokens=1, prompt_logprobs=0)
    scores = [next(iter(each.values())).logprob for each in answer.prompt_logprobs[1:]]
    expected = np.array(reference.prompt_logprobs(PROMPT, model="tiny")[1:])
    assert least < abs(scores - expected).mean() / np.ptp(expected) < most


async def test_short_texts_share_a_request_and_keep_their_own_vectors(server, reference):
    texts = [" ".join(PROMPT.split()[n % 13 :] * (1 + n % 4)) for n in range(60)]

    async def vectors(texts):
        events, failure = await exchange(server, Embed(texts), "embedder")
        assert failure is None
        found = {each.index: each.values for each in events if isinstance(each, Vector)}
        return np.array([found[index] for index in range(len(texts))])

    together, alone = await vectors(texts), np.vstack([await vectors([each]) for each in texts])
    assert abs(together - alone).max() < 1e-6
    assert together[0] @ reference.embedding(PROMPT) > 0.9995


async def test_whisper_hears_in_its_default_precision(server):
    async with Client(server.grpc, model="whisper") as client:
        assert "going to the park" in (await client.transcribe(ENGLISH.read_bytes())).text


def test_our_step_runs_all_of_them(server):
    log = server.log_path.read_text()
    assert log.count("on this CPU") == 5 and "layers one by one" not in log

"""What transformers, PEFT and sentence-transformers save is honoured, or refused by name."""

import asyncio
import json
import re
import subprocess

import pytest

from tests.gateway.process import Gateway
from tests.gateway.programs import libraries
from tests.support import models, weights
from tests.support.models import Model
from tests.support.plain import PlainClient
from tests.support.runtime import SCRIPTS, command
from tests.support.server import Server
from tests.support.waiting import eventually, wait_until
from triton_vllm_client import Client, FailedPreconditionError, InvalidArgumentError

TEXT = "la la la la la la"
CHAT = [{"role": "user", "content": TEXT}]
SERVED = ("rslora", "embeddings", "templated")
BROKEN_ADAPTERS = {
    "dora": "its use_dora is True",
    "more_tokens": "trained with 520 tokens, and this model has 512",
    "headless": "no place for .* of its modules",
}
REFUSED = {
    "ngrams": "no_repeat_ngram_size 3, .*override_generation_config",
    "max_pooled": "it pools by max",
    "layer_normed": "modules.json has Transformer, Pooling, LayerNorm",
    "unknown": "no implementation of this model's architecture, UnheardOfModel, and cannot",
}


@pytest.fixture(scope="module")
def saved():
    sources = {
        "chat": weights.SMOLLM,
        "embedder": weights.MINILM,
        "reranker": weights.CROSS_ENCODER,
    }
    script = SCRIPTS / "save_with_libraries.py"
    return weights.made(
        "saved", script, libraries, text=TEXT, tiny=str(weights.tiny_weights()), **sources
    )


@pytest.fixture(scope="module")
def answers(saved):
    return json.loads((saved / "answers.json").read_text())


@pytest.fixture(scope="module")
def server(saved):
    adapters = {name: saved / name for name in (*SERVED, *BROKEN_ADAPTERS)} | {
        "sql": saved / "plain"
    }
    served = {
        "tiny": models.tiny(adapters, **models.EXACT),
        "penalised": models.smollm(model=saved / "penalised"),
        **{
            name: Model({"model": saved / name} | models.EXACT)
            for name in ("prompted", "dense", "unnormalised", "ranker", "mpnet", "plain", *REFUSED)
        },
    }
    flags = ["--on-demand", "--idle-timeout=15", "--", "--exit-on-error=false"]
    with Server(served, flags=flags, env={"OMP_NUM_THREADS": "1"}) as running:
        yield running


@pytest.fixture(scope="module")
def gateway(server):
    with Gateway(server.grpc) as running:
        yield running


@pytest.fixture
async def sdk(server):
    async with Client(server.grpc, model="tiny") as client:
        yield client


async def test_generation_config_holds_by_every_way_in(server, gateway, sdk, answers):
    expected, named = answers["penalised"], {"model": "penalised"}
    assert len({expected[kind] for kind in ("text", "unpenalised", "unsuppressed")}) == 3
    for own, text in (({}, expected["text"]), ({"repetition_penalty": 1}, expected["unpenalised"])):
        body = named | own | {"prompt": TEXT, "max_tokens": 12}
        async with PlainClient(server.grpc, "penalised") as plain:
            tensors = await plain.ask(
                text_input=TEXT, exclude_input_in_output=True, sampling_parameters=own
            )
        texts = {
            "SDK": (await sdk.generate(TEXT, **named, **own)).text,
            "tensors": tensors.text,
            "OpenAI": gateway.json("/v1/completions", **body)["choices"][0]["text"],
            "/generate": gateway.json("/generate", **body)["text"],
            "FastChat": gateway.json("/worker_generate", **body, max_new_tokens=12, echo=False)[
                "text"
            ],
        }
        assert texts == dict.fromkeys(texts, text)
    chat = gateway.json("/v1/chat/completions", messages=CHAT, **named)
    assert chat["choices"][0]["message"]["content"] == expected["chat"]


@pytest.mark.parametrize("name", SERVED)
async def test_an_adapter_answers_as_in_peft(gateway, sdk, answers, name):
    greedy = {"max_tokens": 12, "temperature": 0}
    assert (await sdk.generate(CHAT, lora=name, **greedy)).text == answers[name]
    reply = gateway.json("/v1/chat/completions", model=name, messages=CHAT, **greedy)
    assert reply["choices"][0]["message"]["content"] == answers[name]


@pytest.mark.parametrize("name", BROKEN_ADAPTERS)
async def test_an_adapter_that_cannot_be_served_says_why(server, sdk, name):
    with pytest.raises(FailedPreconditionError, match=BROKEN_ADAPTERS[name]):
        await sdk.generate(CHAT, lora=name, max_tokens=1)
    assert f"adapter '{name}' is loaded" not in server.log


async def test_a_mistyped_path_and_higher_ranks_fail_no_request(server, sdk, saved, answers):
    table = server.version_folder("tiny") / "multi_lora.json"

    def point(**changes):
        changed = json.loads(table.read_text()) | {name: str(to) for name, to in changes.items()}
        (draft := table.with_name(".draft")).write_text(json.dumps(changed))
        draft.replace(table)

    async def ask(name="sql"):
        return (await sdk.generate(CHAT, lora=name, max_tokens=12, temperature=0)).text

    def checked():
        line = [command("llm-server"), "--check", "--url", server.grpc, "--model", "tiny"]
        return subprocess.run(line, capture_output=True, text=True).stdout

    assert await ask() == answers["plain"]
    point(sql=saved / "plian")
    await eventually(
        lambda: "tiny:sql: serves as before (its folder 'plian' does not" in checked(), timeout=20
    )
    assert await ask() == answers["plain"]

    point(sql=saved / "rank32")
    async with asyncio.timeout(120):
        while (text := await ask()) != answers["rank32"]:
            assert text == answers["plain"]
    point(new=saved / "patterns")
    await eventually(lambda: "new" in server.status("tiny").adapters)
    assert await ask("new") == answers["patterns"]


async def test_prompts_and_width_hold_by_every_way_in(server, gateway, sdk, answers):
    expected = {
        name: pytest.approx(vector, abs=1e-4) for name, vector in answers["prompted"].items()
    }

    def over_http(**fields):
        reply = gateway.json("/v1/embeddings", model="prompted", **{"input": [TEXT]} | fields)
        return reply["data"][0]["embedding"]

    assert (await sdk.embed(TEXT, model="prompted")).vector == expected["default"] == over_http()
    assert (await sdk.embed(TEXT, model="prompted", prompt_name="query")).vector == expected[
        "query"
    ]
    assert (
        over_http(prompt_name="passage") == expected["passage"] == over_http(input_type="document")
    )
    assert over_http(input_type="search_query") == expected["query"]
    assert over_http(input=TEXT * 20, truncate_prompt_tokens=-1) == expected["cut"]
    async with PlainClient(server.grpc, "prompted") as plain:
        call = await plain.ask(embedding_request={"input": TEXT, "prompt_name": "query"})
    assert json.loads(call.text) == expected["query"]
    with pytest.raises(InvalidArgumentError, match=r"prompt_name must be .*'query'"):
        await sdk.embed(TEXT, model="prompted", prompt_name="querry")


@pytest.mark.parametrize("name", ["dense", "unnormalised"])
async def test_modules_give_the_librarys_vector(sdk, answers, name):
    assert (await sdk.embed(TEXT, model=name)).vector == pytest.approx(answers[name], abs=1e-4)


async def test_a_cross_encoder_keeps_its_prompt_and_activation(sdk, answers):
    ranking = await sdk.rerank(TEXT, ["A song."], model="ranker")
    assert ranking.results[0].score == pytest.approx(answers["ranker"], abs=1e-3)


@pytest.mark.parametrize("name", REFUSED)
def test_a_model_that_cannot_be_served_says_what_it_is(server, name):
    wait_until(
        lambda: re.search(rf"llm-server: {name} did not load: .*{REFUSED[name]}", server.log),
        timeout=5,
    )


async def test_an_encoder_that_vllm_lacks_embeds_through_transformers(gateway, answers):
    texts = [TEXT, "la", TEXT[::-1]]
    found = gateway.json("/v1/embeddings", model="mpnet", input=texts)["data"]
    assert [e["embedding"] for e in found] == [pytest.approx(e, abs=1e-4) for e in answers["mpnet"]]


async def test_an_adapters_folder_serves_on_the_model_that_it_names(sdk, answers):
    answer = await sdk.generate(CHAT, model="plain", max_tokens=12, temperature=0)
    assert answer.text == answers["plain"]

"""A team that reaches only the gateway, with keys on, before two replicas of real vLLM."""

import asyncio
import base64
import json
import os
import shutil
import subprocess
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

import httpx
import pytest

from tests.batch.support import Folder
from tests.deploy.tools import run, tool
from tests.gateway.process import Gateway
from tests.gateway.programs import libraries
from tests.support import weights
from tests.support.keys import add_key, bearer
from tests.support.models import EXACT
from tests.support.runtime import ROOT, SCRIPTS
from tests.support.server import Server, tiny
from tests.support.waiting import eventually, wait_until
from triton_vllm_client import Client, InvalidArgumentError, Retry

PROMPT = "The answer is"
GREEDY = {"temperature": 0, "max_tokens": 6}


def trained(text, rank):
    recipe = {"base": str(weights.tiny_weights()), "text": f"{PROMPT} {text}", "rank": rank}
    return weights.made("trained", SCRIPTS / "train_adapter.py", libraries, **recipe)


@pytest.fixture(scope="module")
def replicas():
    alone, model = {"OMP_NUM_THREADS": "1"}, {"vllm_model": tiny(**EXACT)}
    with (
        Server(model, env=alone) as first,
        Server(model, env=alone, flags=["--on-demand"]) as second,
    ):
        yield first, second


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    return tmp_path_factory.mktemp("team") / "gateway.db"


@pytest.fixture(scope="module")
def admin(db):
    return add_key(db, "root", "--admin")


@pytest.fixture(scope="module")
def door(replicas, db, admin):
    with Gateway(
        ",".join(each.grpc for each in replicas), "--grpc-port", 0, "--database", db
    ) as running:
        yield running


def environment(key):
    programs = (str(Path(tool(name)[0]).parent) for name in ("node", "grpcurl"))
    return os.environ | {
        "TRITON_VLLM_API_KEY": key,
        "PATH": os.pathsep.join([*programs, os.environ["PATH"]]),
    }


def usage(door, admin, key):
    rows = door.http.get("/usage", params={"key": key}, headers=bearer(admin)).json()["data"]
    return {row["model"]: (row["requests"], row["completion_tokens"]) for row in rows}


def test_a_model_that_sleeps_wakes_to_check_an_upload(replicas, tmp_path):
    admin = add_key(tmp_path / "db", "root", "--admin")
    with Gateway(replicas[1].grpc, "--database", tmp_path / "db") as gateway:
        assert replicas[1].status().state == "sleeping"
        misfit = weights.make_adapter(seed=1, hidden_size=32)
        said = gateway.manage(admin, "adapters", "add", "wrong", misfit, status=1)
        assert "the adapter 'wrong' cannot be used: it was made for another model" in said
        wait_until(lambda: not replicas[1].status().uploads, "the trial to be cleared away")


def test_a_node_client_streams_through_an_engines_kill(replicas, door, admin, tmp_path, reference):
    env = environment(door.manage(admin, "keys", "add", "node").strip())
    for file in ("package.json", "stream.js"):
        shutil.copy(ROOT / "examples" / "node" / file, tmp_path)
    run("npm", "install", "--no-audit", "--no-fund", cwd=tmp_path, env=env)
    schema = ("-proto-out-dir", "proto", door.grpc, "describe", "inference.GRPCInferenceService")
    run("grpcurl", "-plaintext", *schema, cwd=tmp_path, env=env)
    line = ["node", "stream.js", door.grpc, PROMPT, "2000"]
    undisturbed = run(*line, cwd=tmp_path, env=env).stdout
    assert undisturbed.startswith(reference.text(PROMPT, 6, model="tiny"))

    for each in replicas:
        each.wait_until_serving()
    with subprocess.Popen(line, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True) as node:
        first = node.stdout.read(1)
        engines = [each.engine() for each in replicas]
        for engine in engines:
            engine.suspend()
        (killed,) = (each for each in replicas if each.status().open_requests)
        for server, engine in zip(replicas, engines, strict=True):
            engine.kill() if server is killed else engine.resume()
        assert first + node.stdout.read() == undisturbed
    assert node.returncode == 0
    assert usage(door, admin, "node") == {"vllm_model": (2, 4000)}
    stranger = run(*line, cwd=tmp_path, env=env | {"TRITON_VLLM_API_KEY": ""}, check=False)
    assert stranger.returncode == 1 and "UNAUTHENTICATED" in stranger.stderr
    killed.wait_until_serving()


def test_grpcurl_needs_no_schema_file(door, admin, reference):
    printed = run("sh", ROOT / "examples" / "grpcurl.sh", door.grpc, PROMPT, env=environment(admin))
    (raw,) = json.loads(printed.stdout)["infer_response"]["raw_output_contents"]
    assert base64.b64decode(raw)[4:].decode() == PROMPT + reference.text(PROMPT, 8, model="tiny")


def test_llm_client_runs_and_resumes_a_csv(replicas, door, admin, tmp_path):
    env = environment(door.manage(admin, "keys", "add", "jobs").strip())
    job, direct = Folder(tmp_path, door.grpc), Folder(tmp_path, replicas[0].grpc)
    job.prompts(["id,prompt", *(f"{number},row {number}" for number in range(300))], "in.csv")
    flags = ("--input-prompts=in.csv", "--max-tokens=20", "--temperature=0")
    with job.start(*flags, "--results-file=out.csv", "--concurrency=1", env=env) as first:
        job.wait_for_rows(20, "out.csv")
        first.terminate()
        first.wait()
    assert job.count("out.csv") < 300
    job.run(*flags, "--results-file=out.csv", "--resume", env=env)
    direct.run(*flags, "--results-file=direct.csv")
    texts = [
        [(row["id"], row["text"]) for row in job.rows(name)] for name in ("out.csv", "direct.csv")
    ]
    assert texts[0] == texts[1] and len(texts[0]) == 300
    assert 300 <= usage(door, admin, "jobs")["vllm_model"][0] < 400


@asynccontextmanager
async def under_load(door, key):
    """Yields the count of each answer by the model that gave it. No request may fail."""
    answers, is_over = Counter(), False

    async def by_http():
        async with httpx.AsyncClient(headers=bearer(key), timeout=300, trust_env=False) as http:
            while not is_over:
                body = {"model": "chat", "prompt": PROMPT, **GREEDY}
                reply = await http.post(f"{door.url}/v1/completions", json=body)
                assert reply.status_code == 200, reply.text
                answers[reply.json()["model"], reply.json()["choices"][0]["text"]] += 1

    async def by_grpc():
        async with Client(door.grpc, model="chat", api_key=key, retry=Retry(max_wait=0)) as client:
            while not is_over:
                answers["by gRPC", (await client.generate(PROMPT, **GREEDY)).text] += 1

    async with asyncio.TaskGroup() as group:
        for caller in (by_http, by_http, by_grpc):
            group.create_task(caller())
        yield answers
        is_over = True


@pytest.mark.extended
async def test_an_adapter_is_uploaded_tried_and_rolled_back_under_load(
    replicas, door, admin, reference
):
    first, second = trained("forty-two, of course", 8), trained("not known to anyone", 32)
    base, one, two = (
        reference.text(PROMPT, 6, model="tiny", lora=each) for each in (None, first, second)
    )
    assert len({base, one, two}) == 3

    async def manage(*words, **options):
        return await asyncio.to_thread(door.manage, admin, *words, **options)

    async def until_tuned_says(text):
        answers.clear()
        await eventually(lambda: answers["tuned", text] > 3 and answers["by gRPC", text], "it", 120)

    await manage("aliases", "set", "chat", "vllm_model")
    async with under_load(door, door.manage(admin, "keys", "add", "app").strip()) as answers:
        assert "2 serving" in await manage("adapters", "add", "tuned", first)
        await manage("aliases", "set", "chat", "vllm_model=9", "tuned=1")
        await until_tuned_says(one)
        await eventually(lambda: answers.total() > 1000, "many answers", 120)
        assert (
            0.04
            < sum(n for (_, text), n in answers.items() if text == one) / answers.total()
            < 0.16
        )
        assert {text for _, text in answers} == {base, one} and not answers["vllm_model", one]

        misfit = weights.make_adapter(seed=1, hidden_size=32)
        assert "another model" in await manage("adapters", "add", "tuned", misfit, status=1)
        await until_tuned_says(one)
        assert "2 serving" in await manage("adapters", "add", "tuned", second)
        await until_tuned_says(two)
        assert "2 serving" in await manage("adapters", "rollback", "tuned")
        await until_tuned_says(one)
        assert "no earlier version" in await manage("adapters", "rollback", "tuned", status=1)

        await asyncio.to_thread(replicas[0].restart)
        await eventually(
            lambda: "tuned" in replicas[0].status().uploads, "the new replica to get it"
        )
        async with Client(replicas[0].grpc) as direct:
            assert (await direct.generate(PROMPT, lora="tuned", **GREEDY)).text == one

        await manage("adapters", "remove", "tuned")
        await eventually(lambda: not any(each.status().adapters for each in replicas), "it to go")
        assert "tuned" in (await manage("aliases", "list")).split()[-1]
    assert usage(door, admin, "app").keys() == {"vllm_model", "vllm_model:tuned"}
    assert "root rolled the adapter vllm_model:tuned back from version 2 to 1" in door.log


@pytest.mark.parametrize("kind", ["path", "code"])
async def test_an_uploaded_template_stays_in_the_sandbox(door, admin, tmp_path, kind):
    shutil.copytree(weights.adapter("gamma"), folder := tmp_path / "adapter")
    (private := tmp_path / "private.jinja").write_text("what only the operator may read")
    code = "{{ messages.__class__.__init__.__globals__ }}"
    (folder / "chat_template.jinja").write_text(str(private) if kind == "path" else code)
    door.manage(admin, "adapters", "add", kind, folder)
    async with Client(door.grpc, api_key=admin) as client:
        rendering = client.tokenize([{"role": "user", "content": "a"}], lora=kind)
        if kind == "path":
            assert (await rendering).text == str(private)
        else:
            with pytest.raises(InvalidArgumentError, match="unsafe"):
                await rendering

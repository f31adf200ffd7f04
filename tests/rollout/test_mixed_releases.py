"""This checkout beside the last release, each on the real one-layer model."""

import asyncio
import itertools
import json
import subprocess
from pathlib import Path

import pytest

from tests.gateway.process import Gateway, split_events
from tests.sdk.helpers import Cable
from tests.support.release import ReleasedServer, released
from tests.support.runtime import command
from tests.support.server import Server, tiny
from tests.support.waiting import wait_until

pytestmark = pytest.mark.extended

COMMANDS = {"old": released, "new": command}
LENGTH = 200
both_ways = pytest.mark.parametrize(("one", "other"), [("old", "new"), ("new", "old")])


@pytest.fixture(scope="module")
def servers():
    options = {"models": {"vllm_model": tiny()}, "env": {"OMP_NUM_THREADS": "1"}}
    with ReleasedServer(**options) as old, Server(**options) as new:  # an upgrade beside the old
        assert old.status().protocol < new.status().protocol
        yield {"old": old, "new": new}


@pytest.fixture(scope="module")
def example(reference):
    """A prompt and transformers' answer, without a near-tie that another engine could turn."""
    prompts = (f"{number * 7919} tales" for number in itertools.count(1))
    answers = ((prompt, reference.greedy(prompt, LENGTH, model="tiny")) for prompt in prompts)
    return next((prompt, greedy) for prompt, greedy in answers if greedy.margin > 1e-3)


@both_ways
@pytest.mark.parametrize("sdk", COMMANDS)
async def test_the_sdk_takes_a_stream_from_one_release_to_the_other(
    servers, example, sdk, one, other
):
    prompt, greedy = example
    before = servers[other].status().generated_tokens
    async with Cable(servers[one], dead_after=4000) as cable:
        line = [Path(__file__).with_name("user_program.py"), cable.address, prompt, str(LENGTH)]
        program = await asyncio.create_subprocess_exec(
            COMMANDS[sdk]("python"), *line, stdout=subprocess.PIPE
        )
        assert await program.stdout.readline() == b"begun\n"
        cable.move_to(servers[other])
        results = json.loads((await program.communicate())[0])
    assert results["texts"] == dict.fromkeys(("stream", "generate", "relay"), greedy.text)
    assert results["usage"] == [len(greedy.prompt_token_ids), LENGTH]
    assert results["generated"] > before, "the stream never reached the second server"


@both_ways
def test_a_gateway_before_the_other_releases_server(servers, example, one, other):
    prompt, greedy = example
    body = {"prompt": prompt, "temperature": 0, "max_tokens": LENGTH}
    with Gateway(servers[other].grpc, command=COMMANDS[one]) as gateway:
        assert gateway.http.get("/health").status_code == 200
        assert gateway.post("/generate", streaming=True, **body).text == greedy.text
        assert gateway.json("/v1/completions", **body)["choices"][0]["text"] == greedy.text
        *events, end = split_events(gateway.post("/v1/completions", stream=True, **body).content)
        assert "".join(event["choices"][0]["text"] for event in events) == greedy.text
        assert end == "[DONE]"
        too_long = gateway.frames(prompt="word " * 20_000, max_new_tokens=1)
        assert too_long[-1]["error_code"] == 40303


@both_ways
def test_a_job_killed_under_one_release_is_resumed_under_the_other(
    servers, example, reference, tmp_path, one, other
):
    prompt, results, rows = example[0], tmp_path / "out.jsonl", 300
    lines = [json.dumps({"id": number, "prompt": prompt}) for number in range(rows)]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))

    def job(release, server, *flags):
        line = [COMMANDS[release]("llm-client"), "-u", servers[server].grpc, *flags]
        line += ["--input-prompts=in.jsonl", "--results-file=out.jsonl"]
        return subprocess.Popen([*line, "--temperature=0", "--max-tokens=16"], cwd=tmp_path)

    def saved():
        return results.read_bytes().split(b"\n")[:-1] if results.exists() else []

    with job(one, other, "--concurrency=1") as killed:
        wait_until(lambda: len(saved()) > 5, "some rows")
        killed.kill()
    kept = saved()[:5]
    assert len(saved()) < rows
    assert job(other, one, "--resume").wait() == 0
    assert saved()[:5] == kept
    text = reference.text(prompt, 16, model="tiny")
    assert [(row["id"], row["text"]) for row in map(json.loads, saved())] == [
        (number, text) for number in range(rows)
    ]

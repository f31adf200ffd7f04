"""Blocks outlive their engine, and go only to those whose they are."""

import os
import shutil
import stat
from pathlib import Path

import pytest

from tests.support.models import tiny
from tests.support.server import Server
from tests.support.waiting import wait_until
from tests.support.weights import adapter, tiny_weights
from triton_vllm_client import Caller, Client

LENGTH, CACHED = 700, 672


def prompt(first, length=LENGTH):
    return [first, *(3 + place * 7 % 500 for place in range(length - 1))]


async def ask(server, tokens, model="vllm_model", **options):
    """How many tokens were cached, and the answer with its logprobs."""
    async with Client(server.grpc, model=model) as client:
        answer = await client.generate(tokens, max_tokens=3, temperature=0, logprobs=1, **options)
    return answer.usage.cached_tokens, answer.choices


def files(folder, count):
    wait_until(lambda: len(list(folder.rglob("*.bin"))) >= count, f"{count} blocks")
    return sorted(folder.rglob("*.bin"), key=lambda file: file.stat().st_mtime_ns)


async def test_by_default_they_outlive_an_engine_and_go_with_the_server():
    small = {"num_gpu_blocks_override": 40, "max_model_len": 1024}
    with Server({"vllm_model": tiny(**small)}) as server:
        private = Path(server.triton().environ()["TMPDIR"])
        assert (await ask(server, prompt(5, 40)))[0] == 0
        assert (await ask(server, prompt(5, 33)))[0] == 32
        _, first = await ask(server, prompt(3))
        [*_, newest] = files(private, 21)
        assert stat.S_IMODE(newest.stat().st_mode) == 0o600
        for other in (4, 6):  # which take all the memory
            await ask(server, prompt(other, 1000), background=True)
        assert await ask(server, prompt(3)) == (CACHED, first)
        server.kill_engine()
        assert await ask(server, prompt(3)) == (CACHED, first)
        assert len(files(private, 21)) == 21
    assert not newest.exists()


@pytest.mark.extended
async def test_a_cache_dir_keeps_them_apart_by_weights_adapter_and_scope(tmp_path):
    kept, weights = tmp_path / "kept", shutil.copytree(tiny_weights(), tmp_path / "weights")
    tuned = shutil.copytree(adapter("gamma"), tmp_path / "tuned")
    models = {"vllm_model": tiny({"same": adapter("gamma"), "changed": tuned})}
    models["changed"] = tiny(model=weights, max_num_seqs=8, tokenizer=tiny_weights())
    ann = {"caller": Caller("ann", cache_scope="a")}
    asked = {"plain": {}, "ann": ann, "adapter": {"lora": "same"}, "torn": {}}
    asked |= {"other adapter": {"lora": "changed"}, "other weights": {"model": "changed"}}
    prompts = {name: prompt(3 + place) for place, name in enumerate(asked)}
    with Server(models, flags=["--cache-dir", kept]) as server:
        before, written = {}, {}
        for name, options in asked.items():
            before[name] = (await ask(server, prompts[name], **options))[1]
            written[name] = files(kept, 21 * len(before))[-21:]
        server.stop()
        os.truncate(written["torn"][10], 100)
        for source, target in ((adapter("delta"), tuned), (tiny_weights(seed=1), weights)):
            shutil.copytree(source, target, dirs_exist_ok=True)
        server.start()

        bob = Caller("bob", cache_scope="b")
        for stranger in ({"caller": bob}, {}, {"lora": "same"} | ann):
            assert (await ask(server, prompts["ann"], **stranger))[0] == 0
        after = {name: await ask(server, prompts[name], **each) for name, each in asked.items()}
    for name in ("plain", "ann", "adapter"):
        assert after[name] == (CACHED, before[name])
    assert 0 < after["torn"][0] < CACHED and after["torn"][1] == before["torn"]
    for name in ("other adapter", "other weights"):
        assert after[name][0] == 0 and after[name][1] != before[name]

"""Each release, installed for real: tokens where it has a CPU build, and all else anywhere."""

import os
import subprocess
import sys

import pytest

from tests.compat.releases import CPU_WHEELS, RELEASES
from tests.compat.run import check_without_a_device, run_in
from tests.gateway.process import Gateway
from tests.support import stack
from tests.support.models import smollm, tiny
from tests.support.runtime import CACHE, ROOT, command
from tests.support.server import Server, StartError
from triton_vllm_server.engine.versions import NEWEST_TESTED_VLLM, OLDEST_VLLM

pytestmark = pytest.mark.timeout(1800)  # with the install
AS_THE_DOCKERFILE_DOES = ("-m", "triton_vllm_server.engine.check")


def releases(which):
    chosen = [each for each in RELEASES if which(each)]
    return pytest.mark.parametrize("release", chosen, ids=lambda each: each.name)


@pytest.fixture(autouse=True)
def own_vllm_cache(request, monkeypatch):
    """Or each release would spend seconds rewriting what the last one cached of a model class."""
    if "release" in request.fixturenames:
        name = request.getfixturevalue("release").vllm
        monkeypatch.setenv("VLLM_CACHE_ROOT", str(CACHE / "compat" / f"vllm-cache-{name}"))


def test_both_ends_of_the_supported_range_are_here():
    versions = sorted(each.vllm.rpartition(".")[0] for each in RELEASES)
    assert (versions[0], versions[-1]) == (OLDEST_VLLM, NEWEST_TESTED_VLLM)


@releases(lambda each: each.loads)
def test_without_a_device(release):
    printed = check_without_a_device(release.install() / "bin/python")
    assert f"the backend can use vLLM {release.vllm}" in printed


@releases(lambda each: each.vllm not in CPU_WHEELS)
def test_a_gpu_build_passes_the_check_of_an_image_build(release):
    done = run_in(release.install() / "bin/python", *AS_THE_DOCKERFILE_DOES)
    assert done.returncode == 0, done.stderr[-6000:]


@releases(lambda each: not each.loads)
def test_refused_with_the_remedy_when_an_image_builds_and_when_a_model_loads(release):
    folder, remedy = release.install(), "openai 1.107.3 is too old .* Use 26.10"
    done = run_in(folder / "bin/python", *AS_THE_DOCKERFILE_DOES)
    assert done.returncode == 1 and "Use 26.10" in done.stderr
    server = Server({"vllm_model": tiny()}, flags=[f"--runtime={folder}"], verbose=False)
    with pytest.raises(StartError, match=remedy), server:
        pass


@releases(lambda each: each.serves)
def test_a_prompts_file_and_a_chat(release, reference, tmp_path):
    prompts, results = ROOT / "prompts/prompts.txt", tmp_path / "results.txt"
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    chat = {"model": "vllm_model", "messages": messages, "temperature": 0, "max_tokens": 6}
    with Server({"vllm_model": smollm()}, flags=[f"--runtime={release.install()}"]) as server:
        assert f"(v{release.vllm}" in server.log
        job = [command("llm-client"), f"--url={server.grpc}", "--input-prompts", prompts]
        job += [f"--results-file={results}", "--temperature=0", "--max-tokens=16"]
        subprocess.run(job, check=True)
        with Gateway(server.grpc) as gateway:
            reply = gateway.http.post("/v1/chat/completions", json=chat)
    lines = prompts.read_text().splitlines()
    expected = [f"{line}{reference.text(line)}\n\n=========\n\n" for line in lines]
    assert results.read_text() == "".join(expected)
    answer = reply.raise_for_status().json()["choices"][0]["message"]["content"]
    assert answer == reference.text(messages, 6)


@pytest.mark.extended
@releases(lambda each: each.serves)
def test_the_contract_adapter_and_openai_tests(release):
    patterns = ("backend/test_contract*", "backend/test_adapters", "gateway/test_openai*")
    files = [sorted(ROOT.glob(f"tests/{pattern}.py")) for pattern in patterns]
    assert all(files)
    environment = os.environ | {"TRITON_VLLM_RUNTIME": str(release.install())}
    environment.pop(stack.VARIABLE, None)  # a stack that is already running has another vLLM
    line = [sys.executable, "-m", "pytest", *(file for found in files for file in found)]
    subprocess.run(line, cwd=ROOT, env=environment, check=True)

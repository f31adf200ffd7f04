"""One `llm-server` with four models and no other setting serves a whole application."""

import json
import math
import subprocess

import pytest

from tests.gateway.programs import install, run
from tests.support import weights
from tests.support.audio import ENGLISH
from tests.support.endpoints import free_port
from tests.support.runtime import ROOT, SCRIPTS, command

pytestmark = [pytest.mark.extended, pytest.mark.timeout(1800)]

PACKAGES = (
    *("anthropic", "cohere", "numpy", "openai"),
    *("langchain-classic", "langchain-cohere", "langchain-openai"),
)
MODELS = {
    "chat": weights.SMOLLM,
    "embed": weights.MINILM,
    "rerank": weights.CROSS_ENCODER,
    "speech": weights.WHISPER,
}
DOCUMENTS = next(ROOT.glob("examples/**/documents.txt")).read_text().splitlines()
QUESTION, TEMPLATE, TOKENS = "Who built the lighthouse?", "{found}\n\n{question}", 16


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    python, folder = install(*PACKAGES) / "python", tmp_path_factory.mktemp("application")
    given = {"question": QUESTION, "documents": DOCUMENTS, "template": TEMPLATE, "tokens": TOKENS}
    given["audio"] = str(ENGLISH)
    line = [command("llm-server"), *(f"--model={name}={id}" for name, id in MODELS.items())]
    line += ["--grpc-port=0", "--http-port=0", "--metrics-port=0", "--engine-arg=dtype=float32"]
    line.append(f"--gateway-port={(port := free_port())}")
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert "is ready" in server.stdout.readline()
            url = f"http://127.0.0.1:{port}"
            run(python, SCRIPTS / "use_stock_clients.py", url, json.dumps(given), cwd=folder)
        finally:
            server.terminate()
    return json.loads((folder / "answers.json").read_text())


def chat(text):
    return [{"role": "user", "content": text}]


def test_openais_client(answers, reference):
    assert answers["openai"] == {
        "text": reference.text(chat(QUESTION), TOKENS),
        "vector": pytest.approx(reference.embedding(QUESTION), abs=0.01),
        "transcript": reference.transcript(ENGLISH),
    }


def test_anthropics_client(answers, reference):
    expected = reference.greedy(chat(QUESTION), TOKENS)
    assert answers["anthropic"] == {"text": expected.text, "count": len(expected.prompt_token_ids)}


def test_both_of_coheres_clients(answers, reference):
    expected = [1 / (1 + math.exp(-reference.score(QUESTION, each))) for each in DOCUMENTS]
    assert answers["cohere"] == [pytest.approx(expected, rel=0.01)] * 2


def test_a_langchain_retrieval_chain_with_reranking(answers, reference):
    best = max(DOCUMENTS, key=lambda document: reference.score(QUESTION, document))
    prompt = TEMPLATE.format(found=best, question=QUESTION)
    assert answers["langchain"] == reference.text(chat(prompt), TOKENS)

"""Real programs as the gateway's clients. docs/http.md shows the same commands."""

import json

import openai
import pytest

from tests.gateway.process import Gateway
from tests.gateway.programs import ask_runtime, install, run, serving
from tests.gateway.samples import COUNTED, COUNTING, DIALOGUE, QUESTION
from tests.support.endpoints import free_port
from tests.support.waiting import wait_until
from tests.support.weights import SMOLLM

pytestmark = [pytest.mark.extended, pytest.mark.timeout(1800)]

FACTS = [
    ("The capital of France is", ["Paris", "Rome", "Oslo"]),
    ("The capital of Australia is", ["Canberra", "Sydney", "Perth"]),
    ("The largest planet is", ["Jupiter", "Mars", "Venus"]),
    ("Seven times eight is", ["56", "54", "64"]),
    ("The opposite of cold is", ["hot", "blue", "slow"]),
    ("The number of legs on a spider is", ["eight", "six", "four"]),
    ("The chemical symbol for gold is", ["Au", "Ag", "Go"]),
    ("The longest river in Africa is the", ["Nile", "Congo", "Niger"]),
    ("The month after March is", ["April", "May", "March"]),
    ("Nineteen minus four is", ["fifteen", "four", "nineteen"]),
]
COMMON = {"dataset_path": "json", "test_split": "train", "doc_to_text": "{{question}}"}
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    },
    "complete": {
        "output_type": "generate_until",
        "doc_to_target": " {{choices[0]}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 6, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def test_lm_eval_scores_as_its_transformers_backend_does(gateway, tmp_path):
    hub = "huggingface-hub==" + ask_runtime("importlib.metadata.version('huggingface-hub')")
    lm_eval = (
        install("lm-eval[api]==0.4.13", hub, on_runtime=["accelerate==1.16.0", "peft==0.22.0"])
        / "lm_eval"
    )
    rows = [json.dumps({"question": question, "choices": choices}) for question, choices in FACTS]
    (tmp_path / "facts.jsonl").write_text("\n".join(rows))
    for name, task in TASKS.items():
        data = {"task": name, "dataset_kwargs": {"data_files": str(tmp_path / "facts.jsonl")}}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(COMMON | task | data))

    def evaluate(backend, arguments):
        run(
            *(lm_eval, "--model", backend, "--model_args", arguments, "--device", "cpu"),
            *("--tasks", ",".join(TASKS), "--include_path", ".", "--batch_size", 4),
            *("--output_path", backend, "--log_samples"),
            cwd=tmp_path,
            env={"HF_DATASETS_CACHE": str(tmp_path / "datasets")},
        )
        (results,) = (tmp_path / backend).glob("*/results_*.json")
        scores = json.loads(results.read_text())["results"]
        answers = {
            name: [json.loads(line)["filtered_resps"] for line in samples.read_text().splitlines()]
            for name in TASKS
            for samples in results.parent.glob(f"samples_{name}_*")
        }
        likelihoods = [float(score) for row in answers["choose"] for score, _ in row]
        totals = (scores["choose"]["acc,none"], scores["complete"]["exact_match,none"])
        return totals, answers["complete"], likelihoods

    address = f"base_url={gateway.url}/v1/completions"
    ours = evaluate("local-completions", f"model=vllm_model,{address},tokenizer={SMOLLM}")
    theirs = evaluate("hf", f"pretrained={SMOLLM},dtype=float32")

    gap = max(abs(one - other) for one, other in zip(ours[2], theirs[2], strict=True))
    print(f"accuracy and exact match {ours[0]}; log-likelihoods differ by {gap:.1g} at most")
    assert ours[:2] == theirs[:2]
    assert gap < 0.01
    assert 0 < ours[0][0] < 1


def test_aiperf_completes_every_request(gateway, tmp_path):
    run(
        *(
            install("aiperf==0.13.0") / "aiperf",
            "profile",
            "--url",
            gateway.url,
            "--model",
            "vllm_model",
        ),
        *("--tokenizer", SMOLLM, "--endpoint-type", "chat", "--streaming"),
        *("--request-count", 8, "--concurrency", 4, "--isl", 32, "--osl", 16),
        *("--extra-inputs", "ignore_eos:true", "--use-server-token-count"),
        *("--no-gpu-telemetry", "--no-server-metrics", "--ui-type", "none"),
        cwd=tmp_path,
    )
    (export,) = tmp_path.rglob("profile_export_aiperf.json")
    report = json.loads(export.read_text())
    assert (report["request_count"]["avg"], report["output_sequence_length"]["avg"]) == (8, 16)
    assert not report.get("error_summary")


@pytest.fixture(scope="module")
def fastchat():
    return install("fschat==0.2.36", "pydantic<2", "fastapi<0.120", "pillow") / "python"


def test_fastchats_own_servers_chat_through_the_worker(stack, fastchat, reference, tmp_path):
    controller_port, api_port, worker_port = free_port(), free_port(), free_port()
    controller_url, api_url = f"http://127.0.0.1:{controller_port}", f"http://127.0.0.1:{api_port}"

    def start(module, port, *flags):
        line = (fastchat, "-m", f"fastchat.serve.{module}", "--host", "127.0.0.1", "--port", port)
        ready_url = f"http://127.0.0.1:{port}/docs"
        return serving(*line, *flags, ready_url=ready_url, cwd=tmp_path, env={"LOGDIR": "."})

    client = openai.OpenAI(base_url=f"{api_url}/v1", api_key="unused", max_retries=0)

    def wait_for_registration():
        wait_until(lambda: "alpha" in [card.id for card in client.models.list()], "the worker")

    flags = ("--port", worker_port, "--controller-address", controller_url)
    address = ("--worker-address", f"http://fastchat:secret@127.0.0.1:{worker_port}")
    with (
        Gateway(stack.grpc, *flags, *address, env={"TRITON_VLLM_API_KEYS": "secret"}),
        start("openai_api_server", api_port, "--controller-address", controller_url),
    ):
        with start("controller", controller_port):
            wait_for_registration()
            for model, messages, expected in (
                ("vllm_model", QUESTION, reference.text(QUESTION, 32)),
                ("alpha", DIALOGUE, reference.text(DIALOGUE, 32, lora="alpha")),
                ("tiny", QUESTION, reference.text(QUESTION, 32, model="tiny")),
            ):
                chat = {"model": model, "messages": messages, "temperature": 0, "max_tokens": 32}
                whole = client.chat.completions.create(**chat)
                chunks = client.chat.completions.create(**chat, stream=True)
                streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
                assert whole.choices[0].message.content == streamed == expected

            counting = {"model": "vllm_model", "prompt": COUNTING, "temperature": 0}
            (choice,) = client.completions.create(**counting, max_tokens=5, logprobs=1).choices
            assert choice.text == "".join(choice.logprobs.tokens) == COUNTED
            (vector,) = client.embeddings.create(model="embedder", input="a cat").data
            assert vector.embedding == pytest.approx(reference.embedding("a cat"), abs=1e-3)

        with start("controller", controller_port):
            wait_for_registration()


def test_a_template_named_as_in_fastchat(stack, fastchat, tmp_path):
    (package,) = fastchat.parents[1].glob("lib/*/site-packages/fastchat")
    (tmp_path / "fastchat").symlink_to(package)  # as `pip install --no-deps` would leave it
    flags, env = ("--conv-template", "vicuna_v1.1"), {"PYTHONPATH": str(tmp_path)}
    with Gateway(stack.grpc, *flags, env=env) as gateway:
        conv = gateway.json("/worker_get_conv_template", model="tiny")["conv"]
    assert (conv["roles"], conv["sep_style"], conv["sep2"]) == (["USER", "ASSISTANT"], 2, "</s>")

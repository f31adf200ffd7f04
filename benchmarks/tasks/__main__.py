"""Embedding, reranking and speech through the gateway, each beside a library in its own process.

Nothing is tuned. Requests go one after another, and each round has new inputs, so no cache helps.
"""

import argparse
import array
import base64
import json
import math
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import httpx

from benchmarks.common import describe_machine, markdown_table, positive, prepare_process, say
from benchmarks.serving.child import Child
from tests.gateway.programs import install
from tests.support import weights
from tests.support.audio import recording
from tests.support.endpoints import free_port
from tests.support.server import Model, Server

WORDS = [word for text in topics.values() for word in text.split() if word.isalpha()]


def passage(draw, fewest, most):
    """A run of words from Python's language reference."""
    start = draw.randrange(len(WORDS) - most)
    return " ".join(WORDS[start : start + draw.randint(fewest, most)])


class Embedding:
    title, unit = "Embedding short texts, 128 a request", "texts"
    peer, peer_name = ("onnx_runtime", "model"), "ONNX Runtime"
    model, bits, count, a_request, least_cosine = weights.MINILM, None, 2048, 128, 0.999

    def inputs(self, draw, folder):
        return [passage(draw, 5, 15) for _ in range(self.count)]

    def ask(self, http, texts):
        vectors = []
        for start in range(0, len(texts), self.a_request):
            # As OpenAI's client asks.
            body = {"input": texts[start : start + self.a_request], "encoding_format": "base64"}
            reply = http.post("/v1/embeddings", json=body).raise_for_status().json()
            vectors += (array.array("f", base64.b64decode(e["embedding"])) for e in reply["data"])
        return vectors

    def agree(self, ours, theirs):
        return math.fsum(a * b for a, b in zip(ours, theirs, strict=True)) > self.least_cosine


class QuantizedEmbedding(Embedding):
    title, bits, least_cosine = "The same with `weight_bits` 8", 8, 0.9
    peer, peer_name = ("onnx_runtime", "model_quantized"), "ONNX Runtime, int8"


class Queries(Embedding):
    title, count, a_request = "Embedding one query at a time", 200, 1
    peer, peer_name = ("sentence_transformers", weights.MINILM), "sentence-transformers"


class Reranking:
    title, unit, model, bits = "Reranking 16 passages", "requests", weights.CROSS_ENCODER, None
    peer, peer_name = ("cross_encoder", weights.CROSS_ENCODER), "`CrossEncoder`"

    def inputs(self, draw, folder):
        return [
            [passage(draw, 5, 10), *(passage(draw, 20, 80) for _ in range(16))] for _ in range(16)
        ]

    def ask(self, http, jobs):
        replies = (http.post("/rerank", json={"query": q, "documents": rest}) for q, *rest in jobs)
        return [reply.raise_for_status().json()["results"] for reply in replies]

    def agree(self, ours, theirs):
        return all(abs(each["relevance_score"] - theirs[each["index"]]) < 0.2 for each in ours)


class Transcription:
    title, unit, model, bits = (
        "Transcribing a clip with whisper-tiny",
        "clips",
        weights.WHISPER,
        None,
    )
    peer, peer_name = ("faster_whisper", weights.WHISPER), "faster-whisper, float32"

    def inputs(self, draw, folder):
        """The last samples of each are faint noise."""
        sound, files = recording("mono.wav").read_bytes(), [f"{folder}/{n}.wav" for n in range(8)]
        for file in files:
            noise = b"".join(bytes([draw.randrange(8), 0]) for _ in range(32))
            Path(file).write_bytes(sound[: -len(noise)] + noise)
        return files

    def ask(self, http, files):
        forms = (
            {"data": {"language": "en"}, "files": {"file": Path(f).read_bytes()}} for f in files
        )
        replies = (http.post("/v1/audio/transcriptions", **form) for form in forms)
        return [reply.raise_for_status().json()["text"] for reply in replies]

    def agree(self, ours, theirs):
        """The voice is synthetic, and whisper-tiny only guesses at its first words."""
        return ours.split()[-6:] == theirs.split()[-6:] != []


TASKS = {"embed": Embedding, "embed-int8": QuantizedEmbedding, "queries": Queries}
TASKS |= {"rerank": Reranking, "transcribe": Transcription}


def measure(task, python, rounds):
    """The best rate of ours and of the peer's. The first round only warms them up."""
    settings = {"model": task.model} | ({"weight_bits": task.bits} if task.bits else {})
    line, port = [python, Path(__file__).with_name("peers.py"), *task.peer], free_port()
    pipes, rates = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}, []
    with (
        Child(task.peer_name, line, {"HF_HUB_OFFLINE": "0"}, **pipes) as peer,
        Server({"model": Model(settings)}, flags=["--gateway-port", port]),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=600) as http,
        tempfile.TemporaryDirectory() as folder,
    ):
        for number in range(1 + rounds):
            inputs = task.inputs(random.Random(number), folder)
            peer.resume()
            print(json.dumps(inputs), file=peer.popen.stdin, flush=True)
            if not (reply := peer.popen.stdout.readline()):
                raise peer.failure("failed")
            peer.pause()  # its threads may spin
            seconds, theirs = json.loads(reply)
            began = time.perf_counter()
            ours = task.ask(http, inputs)
            rates.append((len(inputs) / (time.perf_counter() - began), len(inputs) / seconds))
            say(f"{task.title}, round {number}: {rates[-1][0]:,.1f} against {rates[-1][1]:,.1f}")
            if len(ours) != len(theirs) or not all(map(task.agree, ours, theirs)):
                sys.exit(f"{task.title}: the answers differ")
    return map(max, zip(*rates[1:], strict=True))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tasks", description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--rounds", type=positive(int), default=4)
    options = parser.parse_args()
    prepare_process()
    light = ("scikit-learn", "numpy<2", "onnxruntime", "ctranslate2")
    python = install(*light, on_runtime=["sentence-transformers", "faster-whisper"]) / "python"
    rows = []
    for task in (TASKS[name]() for name in options.tasks):
        ours, theirs = measure(task, python, options.rounds)
        rates = [f"{ours:,.1f} {task.unit}/s", f"{task.peer_name}, {theirs:,.1f}"]
        rows.append([task.title, *rates, f"{ours / theirs:.2f}"])
    print(f"The best of {options.rounds} rounds, on {describe_machine()}\n")
    print(markdown_table(["Work", "Ours", "Peer", "Ratio"], rows))


if __name__ == "__main__":
    main()

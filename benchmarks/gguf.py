"""A GGUF file's perplexity through a real server, against `llama-perplexity` on the same file.

Both score the second half of each 512 tokens of Python's reference. It exits 1 on a miss.
"""

import argparse
import math
import re
import statistics
import subprocess
import sys
import tempfile

import httpx

from benchmarks.common import prepare_process, print_targets
from benchmarks.perplexity import logprobs, passages
from benchmarks.serving import llama_cpp
from tests.support.endpoints import free_port
from tests.support.server import Model, Server
from tests.support.weights import SMOLLM

KINDS = ("q8_0", "q4_0", "q4_k_m", "q5_k_m", "q6_k")
CHUNK, TARGET = 512, 1.01


def theirs(file, text):
    with tempfile.NamedTemporaryFile("w") as saved:
        print(text, end="", file=saved, flush=True)
        line = [llama_cpp.program("llama-perplexity"), "--model", file, "--file", saved.name]
        line += ["--ctx-size", str(CHUNK), "--no-escape"]
        printed = subprocess.check_output(line, stderr=subprocess.STDOUT, text=True)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", printed)[1])


def ours(file, text):
    port = free_port()
    with (
        Server({"model": Model({"model": file})}, flags=["--gateway-port", port]),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=600) as http,
    ):
        ids = http.post("/tokenize", json={"model": "model", "prompt": text}).json()["tokens"]
        chunks = (ids[end - CHUNK : end] for end in range(CHUNK, len(ids) + 1, CHUNK))
        scores = [p for each in chunks for p in logprobs(http, "model", each)[CHUNK // 2 :]]
    return math.exp(-statistics.fmean(scores))


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gguf", description=__doc__)
    parser.add_argument("--kinds", nargs="+", default=KINDS)
    kinds = parser.parse_args().kinds
    prepare_process()
    files, text = {kind: llama_cpp.weights(SMOLLM, kind) for kind in kinds}, " ".join(passages(24))
    figures = [(k, ours(f, text), theirs(f, text), "at most", TARGET) for k, f in files.items()]
    return 0 if print_targets(*figures) else 1


if __name__ == "__main__":
    sys.exit(main())

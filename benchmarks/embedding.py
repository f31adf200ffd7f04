"""Embedding short texts with MiniLM: `llm-client --embed` against sentence-transformers.

`llm-client`'s time is the whole command's, from file to file, against a running server. The
library's is that of one `encode` call, with its model loaded.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.common import describe_machine, markdown_table, positive, prepare_process, say
from tests.gateway.programs import install
from tests.support.models import embedder
from tests.support.runtime import command
from tests.support.server import Server
from tests.support.weights import MINILM

_LIBRARY = """
import json, sys, time
from sentence_transformers import SentenceTransformer

model, texts = SentenceTransformer(sys.argv[1]), open(sys.argv[2]).read().splitlines()
model.encode(texts[:64])
began = time.perf_counter()
vectors = model.encode(texts)
print(json.dumps([time.perf_counter() - began, vectors[0].tolist()]))
"""


def short_texts(count):
    """Runs of 5 to 15 words from Python's language reference."""
    words = [word for text in topics.values() for word in text.split() if word.isalpha()]
    draw = random.Random(0)
    starts = draw.sample(range(len(words) - 15), count)
    return [" ".join(words[start : start + draw.randint(5, 15)]) for start in starts]


def by_llm_client(server, texts):
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "vectors.jsonl")
        line = [command("llm-client"), "--url", server.grpc, "--model", "embedder", "--embed"]
        line.append("--overwrite")
        began = time.perf_counter()
        subprocess.run([*line, "--input-prompts", texts, "--results-file", results], check=True)
        seconds = time.perf_counter() - began
        with results.open() as lines:
            return seconds, json.loads(next(lines))["embedding"]


def by_library(python, texts):
    printed = subprocess.check_output([python, "-c", _LIBRARY, MINILM, texts])
    return json.loads(printed.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.embedding", description=__doc__)
    parser.add_argument("--texts", type=positive(int), default=10_000, help="default: %(default)s")
    parser.add_argument("--repeats", type=positive(int), default=2, help="default: %(default)s")
    options = parser.parse_args()
    prepare_process()
    light = ("scikit-learn", "numpy<2")
    python = install(*light, on_runtime=["sentence-transformers"]) / "python"
    with Server({"embedder": embedder()}) as server:
        texts = server.folder / "texts.txt"
        texts.write_text("\n".join(short_texts(options.texts)))
        turns = []
        for _ in range(options.repeats):
            turns.append((by_llm_client(server, texts), by_library(python, texts)))
            say(f"{turns[-1][0][0]:.1f} s against {turns[-1][1][0]:.1f} s")
    (ours, our_vector), (theirs, their_vector) = map(min, zip(*turns, strict=True))
    if max(abs(a - b) for a, b in zip(our_vector, their_vector, strict=True)) > 1e-3:
        sys.exit("The vectors differ.")
    speeds = [f"{options.texts / ours:,.0f}", f"{options.texts / theirs:,.0f}"]
    header = ["llm-client, texts/s", "sentence-transformers", "Ratio"]
    print(
        f"On {describe_machine()}.\n\n{markdown_table(header, [[*speeds, f'{theirs / ours:.2f}']])}"
    )


if __name__ == "__main__":
    main()

"""`llm-client` on a joined table in a bad order, and on rows that have nothing in common."""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import say
from benchmarks.repeated.setting import WORDS, ours
from tests.support.runtime import command
from tests.support.server import Server, tiny

_DOCUMENTS, _LENGTH, _TOKEN_BYTES = 40, 300, 23_040  # the last of SmolLM2's cache
_QUESTIONS = ("What is it about?", "Is it clear?", "Who reads it?", "What is left out?", "Why?")
_AS_GIVEN = """
from triton_vllm_client.batch.command.cli import main
from triton_vllm_client.batch.running import answering
answering.in_order = lambda rows, *_: ([row] for row in rows)
main()
"""


def _seconds(program, server, rows, *flags):
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "rows.jsonl")).write_text("\n".join(map(json.dumps, rows)))
        line = [*program, "-u", server.grpc, "--input-prompts", source, "--temperature=0", *flags]
        began = time.perf_counter()
        subprocess.run([*line, "--results-file", "out.jsonl"], cwd=folder, check=True)
        say(f"{len(rows):,} rows in {(seconds := time.perf_counter() - began):.1f} s")
        return seconds


def _joined(draw):
    starts = draw.sample(range(len(WORDS) - _LENGTH), _DOCUMENTS)
    documents = [" ".join(WORDS[start : start + _LENGTH]) for start in starts]
    return [{"document": each, "question": asked} for each in documents for asked in _QUESTIONS]


def shuffled():
    """The cache has room for a tenth of the documents."""
    cache = {"kv_cache_memory_bytes": _DOCUMENTS // 10 * 420 * _TOKEN_BYTES, "max_model_len": 1024}
    flags, draw = (
        ("--chat", "--template={document}\n\n{question}", "--max-tokens=8"),
        random.Random(0),
    )
    grouped, mixed = [], []
    with ours(**cache) as (server, _):
        for _ in range(2):
            rows = _joined(draw)
            grouped.append(_seconds([command("llm-client")], server, rows, *flags))
            twice = draw.sample(rows * 2, 2 * len(rows))
            mixed.append(_seconds([command("llm-client")], server, twice, *flags))
    name = "Seconds for a shuffled job with each row twice, against grouped and distinct"
    yield name, min(mixed), min(grouped), "at most", 1.25


def unrelated():
    """On the one-layer model, where the client's own work shows most."""
    draw, best = random.Random(0), {}
    programs = {"ordered": [command("llm-client")], "as given": [sys.executable, "-c", _AS_GIVEN]}
    with Server({"vllm_model": tiny()}) as server:
        for name in [*programs, *reversed(programs)] * 2:
            rows = [{"prompt": " ".join(draw.choices(WORDS, k=12))} for _ in range(10_000)]
            rate = len(rows) / _seconds(programs[name], server, rows, "--max-tokens=16")
            best[name] = max(best.get(name, 0), rate)
    yield "Unrelated rows a second, against their given order", *best.values(), "at least", 0.97

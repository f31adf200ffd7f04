"""Is `llm-client` as fast as `vllm run-batch` on an OpenAI batch file?

    python -m benchmarks.run_batch

Each turn starts a new engine with the same settings. `vllm run-batch` is timed from when it says
that it reads the file until it has written the output, and `llm-client` from its start to its exit.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import (
    describe_machine,
    find_device,
    positive,
    prepare_process,
    print_targets,
    say,
)
from benchmarks.serving import suites
from benchmarks.serving.arena import MODEL_NAME, our_server, vllm_run_batch
from tests.support.runtime import command


def write_batch(path, lines, max_tokens):
    with path.open("w") as file:
        for number in range(lines):
            messages = [{"role": "user", "content": f"Question {number}"}]
            body = {"model": MODEL_NAME, "messages": messages}
            body |= {"temperature": 0, "max_completion_tokens": max_tokens}
            line = {"custom_id": f"q-{number}", "method": "POST", "url": "/v1/chat/completions"}
            print(json.dumps(line | {"body": body}), file=file)


def time_ours(suite, source, results):
    with our_server(suite) as server:
        line = [command("llm-client"), "-u", server.grpc]
        line += ["--input-prompts", source, "--results-file", results, "--overwrite"]
        started = time.time()
        subprocess.run(line, check=True, stdout=subprocess.DEVNULL)
        return time.time() - started


def time_vllm(suite, source, results):
    with vllm_run_batch(suite, find_device(), source, results) as child:
        while "Reading batch from" not in child.log:
            if child.popen.poll() is not None:
                raise child.failure("exited")
            time.sleep(0.05)
        started = time.time()
        if child.popen.wait():
            raise child.failure("failed")
    return results.stat().st_mtime - started


def answers(path):
    lines = map(json.loads, path.read_text().splitlines())
    return {
        line["custom_id"]: line["response"]["body"]["choices"][0]["message"]["content"]
        for line in lines
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    count = {"type": positive(int), "metavar": "N"}
    parser.add_argument("--lines", default=5000, **count)
    parser.add_argument("--max-tokens", default=16, **count)
    parser.add_argument("--turns", default=2, help="each contender keeps its best", **count)
    parser.add_argument("--model", default="tiny", help="tiny, smollm, or an id or folder")
    args = parser.parse_args()
    prepare_process()
    suite = suites.build(args.model, "matched", [], find_device())
    contenders = {"llm-client": time_ours, "run-batch": time_vllm}
    best = dict.fromkeys(contenders, 0.0)
    with tempfile.TemporaryDirectory() as folder:
        write_batch(source := Path(folder, "batch.jsonl"), args.lines, args.max_tokens)
        results = {name: Path(folder, f"{name}.jsonl") for name in contenders}
        for _ in range(args.turns):
            for name, run in contenders.items():
                rate = args.lines / run(suite, source, results[name])
                say(f"{name}: {rate:,.0f} lines/s")
                best[name] = max(best[name], rate)
        ours, theirs = map(answers, results.values())
    name = "Lines a second, `llm-client` against `vllm run-batch`"
    met = print_targets((name, *best.values(), "at least", 1))
    alike = sum(ours[key] == text for key, text in theirs.items())
    print(f"\n{alike:,} of {args.lines:,} answers are equal.\n{describe_machine()}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())

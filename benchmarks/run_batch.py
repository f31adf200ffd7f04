"""An OpenAI batch file by `llm-client` and by the Batch API, against `vllm run-batch`.

    python -m benchmarks.run_batch

Each turn starts a new engine with the same settings. `vllm run-batch` is timed from when it says
that it reads the file until it has written the output, `llm-client` from its start to its exit, and
the Batch API from the upload until the output has been downloaded.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from openai import OpenAI

from benchmarks.common import (
    find_device,
    positive,
    prepare_process,
    print_targets,
    say,
)
from benchmarks.serving import suites
from benchmarks.serving.arena import MODEL_NAME, our_server, vllm_run_batch
from tests.support.endpoints import free_port
from tests.support.runtime import command


def write_batch(path, lines, max_tokens):
    with path.open("w") as file:
        for number in range(lines):
            messages = [{"role": "user", "content": f"Question {number}"}]
            body = {"model": MODEL_NAME, "messages": messages}
            body |= {"temperature": 0, "max_completion_tokens": max_tokens}
            line = {"custom_id": f"q-{number}", "method": "POST", "url": "/v1/chat/completions"}
            print(json.dumps(line | {"body": body}), file=file)


def time_client(suite, source, results):
    with our_server(suite) as server:
        line = [command("llm-client"), "-u", server.grpc]
        line += ["--input-prompts", source, "--results-file", results, "--overwrite"]
        started = time.time()
        subprocess.run(line, check=True, stdout=subprocess.DEVNULL)
        return time.time() - started


def time_api(suite, source, results):
    server = our_server(suite)
    server.flags = ["--gateway-port", port := free_port()]
    server.env["TRITON_VLLM_DATABASE"] = str(results.with_suffix(".db"))
    with server, OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused") as api:
        api.models.list(), api.files.list(), api.batches.list()  # the client imports these late
        started = time.time()
        upload = api.files.create(file=source, purpose="batch")
        batch = api.batches.create(
            input_file_id=upload.id, endpoint="/v1/chat/completions", completion_window="24h"
        )
        while batch.status != "completed":
            assert batch.status != "failed", batch.errors
            time.sleep(0.1)
            batch = api.batches.retrieve(batch.id)
        results.write_bytes(api.files.content(batch.output_file_id).content)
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
    contenders = {"llm-client": time_client, "Batch API": time_api, "run-batch": time_vllm}
    best = dict.fromkeys(contenders, 0.0)
    with tempfile.TemporaryDirectory() as folder:
        write_batch(source := Path(folder, "batch.jsonl"), args.lines, args.max_tokens)
        results = {name: Path(folder, f"{name}.jsonl") for name in contenders}
        for _ in range(args.turns):
            for name, run in contenders.items():
                rate = args.lines / run(suite, source, results[name])
                say(f"{name}: {rate:,.0f} lines/s")
                best[name] = max(best[name], rate)
        *ours, theirs = map(answers, results.values())
    peer, title = best.pop("run-batch"), "Lines a second, {} against `vllm run-batch`"
    met = print_targets(*((title.format(n), best[n], peer, "at least", 1.1) for n in best))
    alike = sum(all(each[key] == text for each in ours) for key, text in theirs.items())
    print(f"\n{alike:,} of {args.lines:,} answers are equal.")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())

"""Throughput through the gateway's gRPC port, with keys on, against Triton's own port.

On the one-layer model, where the way there costs most. It exits 1 on a miss.
"""

import argparse
import asyncio
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.common import positive, prepare_process, print_targets, say
from tests.gateway.process import Gateway
from tests.support.keys import add_key
from tests.support.runtime import command
from tests.support.server import Server, tiny
from triton_vllm_client import Client

TARGET = 0.85
SAMPLING = {"temperature": 0, "ignore_eos": True}


def prompts(count):
    return [f"{secrets.token_hex(4)} is where this row begins" for _ in range(count)]


def by_sdk(streams, requests, tokens, streamed, url, key):
    async def ask(client, waiting):
        for prompt in waiting:
            if streamed:
                async for _ in client.stream(prompt, max_tokens=tokens, **SAMPLING):
                    pass
            else:
                await client.generate(prompt, max_tokens=tokens, **SAMPLING)

    async def run():
        async with Client(url, api_key=key) as client:
            await client.generate("a", max_tokens=1)
            waiting, began = iter(prompts(requests)), time.perf_counter()
            await asyncio.gather(*(ask(client, waiting) for _ in range(streams)))
            return requests * tokens / (time.perf_counter() - began)

    return asyncio.run(run())


def by_map(rows, tokens, url, key):
    async def run():
        async with Client(url, api_key=key) as client:
            began = time.perf_counter()
            await client.map(prompts(rows), max_tokens=tokens, progress=False, **SAMPLING)
            return rows * tokens / (time.perf_counter() - began)

    return asyncio.run(run())


def by_command(rows, tokens, url, key):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.txt").write_text("\n".join(prompts(rows)))
        line = [command("llm-client"), "-u", url, "--input-prompts=in.txt", "--temperature=0"]
        line += [f"--max-tokens={tokens}", "--results-file=out.jsonl"]
        env, began = os.environ | {"TRITON_VLLM_API_KEY": key}, time.perf_counter()
        subprocess.run(line, cwd=folder, env=env, check=True, capture_output=True)
        return rows * tokens / (time.perf_counter() - began)


LOADS = {
    "SDK, 1 stream": partial(by_sdk, 1, 16, 128, True),
    "SDK, 16 streams": partial(by_sdk, 16, 256, 128, True),
    "SDK, 256 streams": partial(by_sdk, 256, 1024, 128, True),
    "SDK, 256 whole answers": partial(by_sdk, 256, 1024, 128, False),
    "map, 100 tokens a row": partial(by_map, 2000, 100),
    "llm-client, 100 tokens a row": partial(by_command, 2000, 100),
    "llm-client, 16 tokens a row": partial(by_command, 8000, 16),
}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.door", description=__doc__)
    parser.add_argument("--rounds", type=positive(int), default=5)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=LOADS)
    args, figures = parser.parse_args(), []
    prepare_process()
    with tempfile.TemporaryDirectory() as folder, Server({"vllm_model": tiny()}) as server:
        key = add_key(database := Path(folder, "db"), "team")
        with Gateway(server.grpc, "--grpc-port", 0, "--database", database) as gateway:
            for name in args.loads:
                rates = {gateway.grpc: [], server.grpc: []}
                for number in range(args.rounds):
                    for url in reversed(rates) if number % 2 else rates:
                        rates[url].append(LOADS[name](url, key))
                say(f"{name}: {[list(map(round, each)) for each in rates.values()]}")
                medians = map(statistics.median, rates.values())
                figures.append((f"{name}, tokens/s", *medians, "at least", TARGET))
    return 0 if print_targets(*figures) else 1


if __name__ == "__main__":
    sys.exit(main())

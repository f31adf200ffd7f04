"""The prefix cache's hit rate over real replicas: the SDK's routing against round-robin.

python -m benchmarks.affinity

Every request is one of many long documents followed by a question of its own. One replica's cache
cannot hold all the documents, but the replicas together can. The figures are vLLM's own counts.
"""

import argparse
import asyncio
import contextlib
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

from benchmarks.common import describe_machine, markdown_table, positive, prepare_process, say
from tests.support.server import Server, tiny
from triton_vllm_client import Client

_ORDINARY_TOKENS = range(5, 512)
_QUESTION_TOKENS = 16
_BLOCK_TOKENS = 128


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    defaults = {
        "--replicas": 2,
        "--documents": 64,
        "--document-tokens": 1024,
        "--cache-tokens": 49_152,
        "--requests": 1024,
        "--concurrency": 16,
    }
    for flag, default in defaults.items():
        parser.add_argument(flag, type=positive(int), default=default, help=f"(default: {default})")
    return parser.parse_args()


def make_prompts(args):
    draw = random.Random(0)
    documents = [
        draw.choices(_ORDINARY_TOKENS, k=args.document_tokens) for _ in range(args.documents)
    ]
    return [
        draw.choice(documents) + draw.choices(_ORDINARY_TOKENS, k=_QUESTION_TOKENS)
        for _ in range(args.requests)
    ]


async def run(name, clients, prompts, concurrency):
    """Send the prompts through the clients in turn. The salt keeps each run's cache its own."""
    jobs = zip(prompts, itertools.cycle(clients))
    answers = []

    async def work():
        for prompt, client in jobs:
            answer = await client.generate(prompt, temperature=0, max_tokens=4, cache_salt=name)
            answers.append(answer)

    await asyncio.gather(*(work() for _ in range(concurrency)))
    return answers


async def compare(servers, args):
    prompts = make_prompts(args)
    addresses = [server.grpc for server in servers]
    contenders = {"Round-robin": addresses, "SDK": [addresses]}
    rows = []
    for name, urls in contenders.items():
        say(f"{name}...")
        before = [server.status().generated_tokens for server in servers]
        async with contextlib.AsyncExitStack() as stack:
            clients = [await stack.enter_async_context(Client(url)) for url in urls]
            answers = await run(name, clients, prompts, args.concurrency)
        work = [s.status().generated_tokens - b for s, b in zip(servers, before, strict=True)]
        asked = sum(answer.usage.prompt_tokens for answer in answers)
        cached = sum(answer.usage.cached_tokens for answer in answers)
        rows.append(
            [name, f"{cached / asked:.1%}", f"{asked - cached:,}", f"{max(work) / sum(work):.0%}"]
        )
    header = ["Routing", "Hit rate", "Prompt tokens computed", "Busiest replica's share"]
    return markdown_table(header, rows)


def main():
    args = parse_arguments()
    prepare_process()
    cache = {
        "block_size": _BLOCK_TOKENS,
        "num_gpu_blocks_override": args.cache_tokens // _BLOCK_TOKENS,
    }
    servers = [
        Server({"vllm_model": tiny(**cache)}, env={"OMP_NUM_THREADS": "1"})
        for _ in range(args.replicas)
    ]
    say(f"Starting {args.replicas} replicas...")
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor() as threads:
            list(threads.map(stack.enter_context, servers))
        table = asyncio.run(compare(servers, args))
    print(f"{table}\n\nOn {describe_machine()}.")


if __name__ == "__main__":
    main()

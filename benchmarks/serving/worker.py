"""A load generator's process: `worker CLIENT OPTIONS`, then a JSON line of results per cell."""

import asyncio
import gc
import importlib
import json
import os
import sys

import uvloop

from benchmarks.serving.load import Cell


async def serve(generator, replies):
    await generator.open()
    gc.freeze()  # so that no client pays for collections over its imports
    print(json.dumps("ready"), file=replies)
    try:
        while line := await asyncio.to_thread(sys.stdin.readline):
            print(json.dumps(await generator.run(Cell(**json.loads(line)))), file=replies)
            gc.collect()
    finally:
        await generator.close()


def main():
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # vLLM logs to standard output
    client = importlib.import_module(f"benchmarks.serving.clients.{sys.argv[1]}")
    uvloop.run(serve(client.Generator(**json.loads(sys.argv[2])), replies))


if __name__ == "__main__":
    main()

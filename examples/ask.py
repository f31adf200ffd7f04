"""Start a server with one of the examples, stream its answer to a question, and stop it."""

import argparse
import asyncio
import re
import subprocess
import sys
from pathlib import Path

from triton_vllm_client import Client, TritonVLLMError

PIPELINES = {"retrieval": "retrieval", "guard": "guarded"}
FREE_PORTS = ["--grpc-port=0", "--http-port=0", "--metrics-port=0"]


async def print_answer(address, model, question):
    async with Client(address, model=model) as client:
        async for chunk in client.stream(question, temperature=0, max_tokens=60):
            print(chunk.text, end="", flush=True)
    print()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", choices=PIPELINES)
    parser.add_argument("question")
    args = parser.parse_args()
    repository = Path(__file__).parent / args.example / "models"
    line = [Path(sys.executable).with_name("llm-server"), "--model-repository", repository]
    with subprocess.Popen([*line, *FREE_PORTS], stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (ready := re.search(r"grpc=(\S+)", server.stdout.readline())):
                sys.exit("llm-server did not start")
            asyncio.run(print_answer(ready[1], PIPELINES[args.example], args.question))
        except TritonVLLMError as error:
            sys.exit(error.message)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()

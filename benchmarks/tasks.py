"""Reranking and transcription through the gateway, beside `vllm serve` with the same settings."""

import argparse
import asyncio
import contextlib
import random
import statistics
import sys
import time

import aiohttp

from benchmarks.common import (
    describe_machine,
    find_device,
    markdown_table,
    positive,
    prepare_process,
    say,
)
from benchmarks.serving.arena import MODEL_NAME, our_server, vllm_serve
from benchmarks.serving.child import HttpServer
from benchmarks.serving.suites import build
from tests.support import weights
from tests.support.audio import recording
from tests.support.endpoints import free_port
from tests.support.runtime import command

TARGET = 0.9
OURS, THEIRS = "Gateway", "`vllm serve`"
TEXT = "the ferry to an island leaves from that pier when tickets are sold in summer"


class Reranking:
    model, context = weights.CROSS_ENCODER, 512
    path, requests, at_once = "/rerank", 32, 8

    def request(self, chance):
        words = TEXT.split()
        query, *documents = (" ".join(chance.choices(words, k=k)) for k in [8, *[40] * 16])
        return {"json": {"model": MODEL_NAME, "query": query, "documents": documents}}

    def agree(self, ours, theirs):
        one, other = (
            {each["index"]: each["relevance_score"] for each in reply["results"]}
            for reply in (ours, theirs)
        )
        return all(abs(one[index] - other[index]) < 0.01 for index in other)


class Transcription:
    model, context = weights.WHISPER, 448
    path, requests, at_once = "/v1/audio/transcriptions", 16, 8

    def __init__(self):
        self._audio = recording("mono.wav").read_bytes()

    def request(self, chance):
        """Its last samples are faint noise, or vLLM's caches would know the recording."""
        noise = b"".join(bytes([chance.randrange(8), 0]) for _ in range(32))
        form = aiohttp.FormData({"model": MODEL_NAME, "language": "en"})
        form.add_field("file", self._audio[: -len(noise)] + noise, filename="speech.wav")
        return {"data": form}

    def agree(self, ours, theirs):
        return ours["text"].split() == theirs["text"].split() != []


TASKS = {"rerank": Reranking, "transcribe": Transcription}


async def play(task, port, seed, count):
    """The replies, and the requests a second."""
    chance, room = random.Random(seed), asyncio.Semaphore(task.at_once)
    requests = [task.request(chance) for _ in range(count)]
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", raise_for_status=True) as session:

        async def ask(request):
            async with room, session.post(task.path, **request) as reply:
                return await reply.json()

        began = time.perf_counter()
        replies = await asyncio.gather(*map(ask, requests))
        return replies, count / (time.perf_counter() - began)


def measure(task, rounds, requests):
    """Each contender's requests a second in each round. They take turns, after a warm-up."""
    suite = build(task.model, "matched", [], device := find_device())
    suite.settings["max_model_len"] = task.context
    with contextlib.ExitStack() as running:
        theirs = running.enter_context(vllm_serve(suite, device))
        line = [command("llm-gateway"), "--url", running.enter_context(our_server(suite)).grpc]
        gateway = running.enter_context(HttpServer("llm-gateway", line, free_port()))
        servers, rates = {OURS: gateway, THEIRS: theirs}, {OURS: [], THEIRS: []}
        for server in servers.values():
            server.wait_until_ready()
            asyncio.run(play(task, server.port, "warm-up", min(task.at_once, requests)))
        for number in range(rounds):
            replies = {}
            for name in [*servers][:: -1 if number % 2 else 1]:
                theirs.resume() if name == THEIRS else theirs.pause()  # it may spin when idle
                replies[name], rate = asyncio.run(play(task, servers[name].port, number, requests))
                rates[name].append(rate)
                say(f"{task.path}, round {number + 1}, {name}: {rate:.2f} requests/s")
            if not all(map(task.agree, replies[OURS], replies[THEIRS])):
                sys.exit(f"the answers of {task.path} differ")
    return rates


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tasks", description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--rounds", type=positive(int), default=4)
    parser.add_argument("--requests", type=positive(int), help="in each round")
    options = parser.parse_args()
    prepare_process()
    rows, ratios = [], []
    for task in (TASKS[name]() for name in options.tasks):
        rates = measure(task, options.rounds, options.requests or task.requests)
        ours, theirs = (statistics.median(rates[name]) for name in (OURS, THEIRS))
        ratios.append(ours / theirs)
        rows.append([f"`{task.path}`", f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}"])
    print(f"Requests a second, the median of {options.rounds} rounds, on {describe_machine()}\n")
    print(markdown_table(["Route", OURS, THEIRS, "Ratio"], rows))
    if min(ratios) < TARGET:
        sys.exit(f"below the target of {TARGET}")


if __name__ == "__main__":
    main()

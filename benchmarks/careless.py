"""Clients that do to Triton what ours avoids: gRPC cancels, gRPC deadlines and dying mid-stream."""

import asyncio
import contextlib
import itertools
import os
import random
import sys

import grpc
import uvloop
from tritonclient.grpc import service_pb2_grpc

from tests.support.plain import CHANNEL_OPTIONS, build_request
from tests.support.runtime import ROOT

# Triton's race is met when a cancel arrives just as a request ends, so most streams aim for that.
_SHORT_LENGTHS = (1, 2, 3)
_CROWDED_SHARE, _CROWDED_LENGTHS = 0.05, (1, 4, 20, 500)
_PATIENCE_SECONDS = 0.02
_AIM_SECONDS = 0.002
_WAYS = ("deadline", "cancel after a time", "cancel at a response", "cancel at the flag")


async def run_and_kill(url, *, callers, seconds, seed, prompt="Hello", flag_delay=0.0):
    """Let a careless process work for `seconds`, kill it, and return the streams it opened.

    `flag_delay` is the server's `final_flag_delay`, which the process's timers aim at.
    """
    line = [sys.executable, "-m", "benchmarks.careless", url, prompt]
    line += map(str, (callers, seed, flag_delay))
    process = await asyncio.create_subprocess_exec(*line, cwd=ROOT, stdout=asyncio.subprocess.PIPE)
    try:
        first = await process.stdout.read(1)
        await asyncio.sleep(seconds)
        if not first or process.returncode is not None:
            raise RuntimeError("the careless client ended by itself")
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        rest, _ = await process.communicate()
    return len(first + rest)


async def _abandon_streams(stub, dice, prompt, flag_delay):
    while True:
        is_crowded = dice.random() < _CROWDED_SHARE
        lengths = _CROWDED_LENGTHS if is_crowded else _SHORT_LENGTHS
        way = dice.choice(_WAYS)
        requests = [
            build_request(
                "vllm_model",
                str(id),
                text_input=prompt,
                # A whole answer's one response is its last, which tells when the flag is due.
                stream=way != "cancel at the flag" and dice.random() < 0.8,
                sampling_parameters={"max_tokens": dice.choice(lengths)},
            )
            for id in range(6 if is_crowded else 1)
        ]
        patience = dice.uniform(0.002, _PATIENCE_SECONDS) + dice.choice((0, flag_delay))
        stream = stub.ModelStreamInfer(
            iter(requests), timeout=patience if way == "deadline" else None
        )
        os.write(1, b".")
        match way:
            case "deadline":
                await _read(stream, None)
            case "cancel after a time":
                await asyncio.sleep(patience)
            case "cancel at a response":
                await _read(stream, dice.randint(1, 3))
            case "cancel at the flag":
                await _read(stream, 1)
                await asyncio.sleep(flag_delay + dice.uniform(-_AIM_SECONDS, _AIM_SECONDS))
        stream.cancel()


async def _read(stream, most):
    try:
        for count in itertools.count(1):
            if await stream.read() is grpc.aio.EOF or count == most:
                return
    except asyncio.CancelledError:
        pass  # gRPC's own, when a deadline meets a write; this process ends only by a kill
    except grpc.aio.AioRpcError as error:
        if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
            await asyncio.sleep(0.1)  # the server is down: do not spin


async def _main(url, prompt, callers, seed, flag_delay):
    dice = random.Random(seed)
    channel = grpc.aio.insecure_channel(url, CHANNEL_OPTIONS)
    stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
    await asyncio.gather(
        *(_abandon_streams(stub, dice, prompt, float(flag_delay)) for _ in range(int(callers)))
    )


if __name__ == "__main__":
    uvloop.run(_main(*sys.argv[1:]))

"""Kill `llm-client` before its first storage call, then before its second, and so on.

Usage: crash_points.py START_FOLDER FLAGS... ; after each kill, the same flags run to the end in
that copy of the folder. It forks, since a hundred fresh interpreters would take a minute.
"""

import itertools
import os
import shutil
import signal
import sys

import grpc  # noqa: F401 (imported once, for every child)

import triton_vllm_client._replicas.pool
import triton_vllm_client.batch.job  # noqa: F401
from triton_vllm_client.batch.cli import main

CALLS = {"execute", "executemany", "executescript", "fsync", "ftruncate", "replace", "unlink"}
CALLS |= {"write", "writelines", "close"}


def run(folder, flags, fatal_call=None):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    calls = itertools.count(1)

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in CALLS:
            place = frame.f_code.co_filename
            if ("/writing/" in place or "pathlib" in place) and next(calls) == fatal_call:
                os.kill(os.getpid(), signal.SIGKILL)

    os.chdir(folder)
    sys.setprofile(watch if fatal_call else None)
    os._exit(main(flags))


if __name__ == "__main__":
    start, *flags = sys.argv[1:]
    for point in itertools.count(1):
        folder = shutil.copytree(start, f"{start}.{point}")
        if run(folder, flags, point) != -signal.SIGKILL:
            break
        shutil.copytree(folder, f"{folder}.killed")
        assert run(folder, flags) == 0, f"after a kill at call {point}"

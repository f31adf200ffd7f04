"""What the benchmarks share: flag types, statistics, tables and a description of the machine."""

import argparse
import math
import os
import platform
import resource
import signal
import sys
from pathlib import Path

import psutil

from tests.support.hub import go_offline
from triton_vllm_server.launcher.runtime.gpu import choose_device
from triton_vllm_server.launcher.runtime.interpreter import find_base_python


def positive(kind):
    """An argparse type for a finite `kind` above zero."""

    def read(text):
        value = kind(text)
        if not 0 < value < math.inf:
            raise argparse.ArgumentTypeError(f"must be above zero, not {text}")
        return value

    read.__name__ = kind.__name__
    return read


def prepare_process():
    """Get the models, allow thousands of connections, and let SIGTERM stop servers as Ctrl-C."""
    go_offline()
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)


def say(text):
    """Progress, on standard error so that standard output holds only results."""
    print(text, file=sys.stderr, flush=True)


def markdown_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def print_targets(*figures):
    """Each is a name, a value, a base, "at most" or "at least", and a ratio. Return if all hold."""
    table, all_met = [], True
    for name, value, base, side, target in figures:
        met = value / base <= target if side == "at most" else value / base >= target
        all_met &= met
        verdict = f"{side} {target}" + ("" if met else " (missed)")
        table.append((name, f"{value:,.5g}", f"{base:,.5g}", f"{value / base:.2f}", verdict))
    print(markdown_table(("Figure", "Measured", "Against", "Ratio", "Target"), table))
    print(f"\n{describe_machine()}")
    return all_met


def find_device():
    return choose_device(None, find_base_python())


def describe_machine():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    processor = next(names, platform.machine())
    memory = psutil.virtual_memory().total / 2**30
    return f"{len(os.sched_getaffinity(0))} cores of {processor}, {memory:.0f} GiB"

"""Samples the server's memory and judges whether it levels off."""

import contextlib
import os
import statistics
from pathlib import Path

import psutil

from tests.support.processes import arguments

# Growth between the last two thirds that still counts as level: the larger of these.
_LEVEL_MIB, _LEVEL_SHARE = 4, 0.01


class MemoryWatch:
    def __init__(self, server):
        """Make it after the last kill: a restart would hide a leak."""
        gateways = [each for each in server.processes() if "gateway" in " ".join(arguments(each))]
        self._stub = server.stub()
        self._processes = {
            "Triton": server.triton(),
            "Stub": self._stub,
            "Front end": server.front_end(),
            "Engine": server.engine(),
            "Gateway": next(each for each in gateways if each.pid != server.process.pid),
        }
        self._samples = []

    def sample(self):
        # A process that has died is reported as an unplanned restart.
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
            sizes = {name: each.memory_info().rss for name, each in self._processes.items()}
            self._samples.append(sizes | {"Shared memory": self._shared()})

    def thirds(self):
        """`{name: the median MiB of each third of the samples}`."""
        size = len(self._samples) // 3
        parts = [self._samples[third * size : (third + 1) * size] for third in range(3)]
        return {
            name: [statistics.median(sample[name] for sample in part) / 2**20 for part in parts]
            for name in (self._samples[0] if size else ())
        }

    def _shared(self):
        maps = Path(f"/proc/{self._stub.pid}/maps").read_text().split()
        files = {word for word in maps if word.startswith("/dev/shm/") and os.path.exists(word)}
        return sum(map(os.path.getsize, files))


def is_level(thirds):
    """The first third is the warm-up."""
    _, middle, last = thirds
    return last - middle <= max(_LEVEL_MIB, _LEVEL_SHARE * middle)

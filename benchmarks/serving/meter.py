"""CPU time and peak memory of each kind of process during one run."""

import collections
import contextlib
import threading

import psutil

from tests.support.processes import role, tree

_INTERVAL = 1  # each look takes time from the contender


class Meter:
    """`roots` names processes. Their descendants count under the same name, except for Triton,
    its stub and the engine, which get their own."""

    def __init__(self, roots):
        self._names = {
            process: name if role(process) == "other" else role(process)
            for name, root in roots.items()
            for process in tree(root)
        }
        self._client = roots["client"]
        self._ended = threading.Event()
        self._sampler = threading.Thread(target=self._sample_until_ended)
        self.cpu_seconds = {}
        self.peak_mib = self._memory()

    def __enter__(self):
        self._cpu_before = self._cpu()
        self._sampler.start()
        return self

    def __exit__(self, *error):
        self._ended.set()
        self._sampler.join()
        self.cpu_seconds = {name: now - self._cpu_before[name] for name, now in self._cpu().items()}

    def _sample_until_ended(self):
        ended = False
        while not ended:
            ended = self._ended.wait(_INTERVAL)
            self.peak_mib |= self._memory()  # a Counter's union keeps the larger

    def _memory(self):
        # llm-client comes and goes as a child of its load generator.
        names = dict.fromkeys(tree(self._client), "client") | self._names
        return _add_up(names, lambda process: process.memory_info().rss / 2**20)

    def _cpu(self):
        return _add_up(self._names, lambda process: sum(process.cpu_times()[:4]))


def _add_up(names, read):
    totals = collections.Counter()
    for process, name in names.items():
        with contextlib.suppress(psutil.NoSuchProcess):
            totals[name] += read(process)
    return totals

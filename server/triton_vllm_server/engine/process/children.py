"""Ties vLLM's processes to the engine's, so that none outlives it, even after SIGKILL.

`multiprocessing` imports the parent's main module in each process that it spawns, before anything
else. The engine's process has no main module of its own, so this one takes the place.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def end_children_with_parent() -> None:
    sys.modules["__main__"].__spec__ = __spec__
    os.register_at_fork(after_in_child=_die_with_parent)


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


if __name__ == "__mp_main__":
    _die_with_parent()

"""Ties the engine's processes to the stub, so that none outlives it, even after SIGKILL.

`multiprocessing` imports the parent's main module in each process that it spawns, before anything
else. The stub has no main module of its own, so this one takes the place.
"""

import ctypes
import signal
import sys

_PR_SET_PDEATHSIG = 1


def tether_spawned_processes() -> None:
    sys.modules["__main__"].__spec__ = __spec__


if __name__ == "__mp_main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Ctrl-C in a terminal reaches the whole group, but the engine must finish its requests.
    signal.signal(signal.SIGINT, signal.SIG_IGN)

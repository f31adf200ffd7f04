"""Forks vLLM's core from the front end, which saves importing vLLM again.

Every release needs it: on a CPU, vLLM would only ever spawn.
"""

import multiprocessing
from collections.abc import Callable

from vllm.v1.engine import utils


def fork_the_core(is_safe: Callable[[], bool]) -> None:
    utils.get_mp_context = lambda: multiprocessing.get_context("fork" if is_safe() else "spawn")

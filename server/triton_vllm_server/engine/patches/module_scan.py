"""Lets a worker start in a process that has imported Numba.

vLLM reads `vars()` of every global of every module, and llvmlite's library answers any name with
a function. Releases from 0.32 need it, on a CPU.
"""

from llvmlite.binding import ffi


def survive_the_module_scan() -> None:
    ffi.lib._fntab["__dict__"] = {}

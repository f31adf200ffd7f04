"""Compiles the products for a processor that may not be here, and prints their machine code."""

import sys

from triton_vllm_server.engine.cpu.kernels import processor

processor.HAS_AMX = sys.argv[1] == "amx"  # which Linux would refuse on another

from triton_vllm_server.engine.cpu.kernels.tiles import MULTIPLIERS  # noqa: E402

for kernel in MULTIPLIERS.values():
    print(kernel.compiled._library.get_asm_str())

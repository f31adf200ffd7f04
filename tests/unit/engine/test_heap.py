"""In a process of its own, since the allocator's settings cannot be undone."""

import subprocess
import sys

_MIB_KEPT_BY_A_THREAD = """
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil

from triton_vllm_server.engine import heap

if sys.argv[1] == "returned":
    heap.return_large_blocks()
before = psutil.Process().memory_info().rss
with ThreadPoolExecutor(1) as pool:
    for _ in range(3):
        pool.submit(lambda: len(b"x" * (24 << 20))).result()
    print(psutil.Process().memory_info().rss - before >> 20)
"""


def mib_kept(way):
    return int(subprocess.check_output([sys.executable, "-c", _MIB_KEPT_BY_A_THREAD, way]))


def test_a_thread_gives_back_what_a_large_request_took():
    assert mib_kept("returned") < 4 < 20 < mib_kept("as glibc would")

"""Makes glibc give freed memory back. With another C library nothing is done."""

import ctypes
import time
from typing import Final

_LIBC: Final = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BYTES: Final = 1 << 20
_TRIM_SECONDS: Final = 5


def return_large_blocks() -> None:
    """Or each thread keeps up to 64 MiB of the largest request that it has ever worked on."""
    if set_option := getattr(_LIBC, "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, _LARGE_BYTES)
        set_option(_M_TRIM_THRESHOLD, 2 * _LARGE_BYTES)


def keep_trimming() -> None:
    """Tensors of ever-changing sizes leave holes in the heap, which would only ever grow."""
    while trim := getattr(_LIBC, "malloc_trim", None):
        time.sleep(_TRIM_SECONDS)
        trim(0)

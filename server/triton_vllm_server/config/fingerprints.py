"""Fingerprints go by content, so that copies on any machine have the same one.

Jobs and batches store them, so what goes into one must not change.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Final

WHOLE_BYTES: Final = 32 << 20
_BLOCK: Final = 4096
_BLOCKS_A_TENSOR: Final = 16
_BLOCKS_A_FILE: Final = 4096  # where its tensors' places are not known


def fingerprint_of(*parts: object) -> str:
    text = json.dumps(parts, sort_keys=True, default=bytes.hex)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def sample_digest(file: Path) -> bytes:
    """Of a large file, some blocks of every tensor: training that changes one changes all over."""
    digest = hashlib.sha256()
    with file.open("rb", buffering=0) as opened:
        for start, size in _blocks(opened.fileno(), file.suffix == ".safetensors"):
            digest.update(os.pread(opened.fileno(), size, start))
    return digest.digest()


def _blocks(descriptor: int, has_header: bool) -> Iterator[tuple[int, int]]:
    if (size := os.fstat(descriptor).st_size) <= WHOLE_BYTES:
        yield 0, size
    elif has_header:
        data = 8 + min(int.from_bytes(os.pread(descriptor, 8, 0), "little"), WHOLE_BYTES)
        yield 0, data
        for name, tensor in json.loads(os.pread(descriptor, data - 8, 8)).items():
            if name != "__metadata__":
                start, end = tensor["data_offsets"]
                yield from _spread(data + start, end - start, _BLOCKS_A_TENSOR)
    else:
        yield from _spread(0, size, _BLOCKS_A_FILE)


def _spread(start: int, size: int, count: int) -> list[tuple[int, int]]:
    if size <= count * _BLOCK:
        return [(start, size)]
    return [(start + (size - _BLOCK) * each // (count - 1), _BLOCK) for each in range(count)]

"""A folder with a file for each block, which several engines and servers may share.

A file has the block's bytes and then their checksum. This module needs no vLLM.
"""

import contextlib
import os
import shutil
import zlib
from pathlib import Path
from typing import Any, Final

FORMAT: Final = "kv-1"
"""The name of our own folder within the user's. Nothing outside it is ever deleted."""
_CHECKSUM_BYTES: Final = 4
_TRIMS: Final = 16  # while as much as the limit is written
_SHARE_OF_THE_DISK: Final = 0.25


class BlockStore:
    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._room = 0  # until the next trimming

    def has(self, key: bytes) -> bool:
        return os.path.exists(self._path(key))

    def read(self, key: bytes, block: Any) -> bool:
        """Into `block`. One that is torn is deleted, and leaves zeros there."""
        checksum = bytearray(_CHECKSUM_BYTES + 1)
        with contextlib.suppress(OSError), open(self._path(key), "rb", buffering=0) as file:
            size = os.readv(file.fileno(), [block, checksum])
            if size == len(block) + _CHECKSUM_BYTES and checksum[:-1] == _checksum(key, block):
                return True
            os.unlink(self._path(key))
        block[:] = 0  # its next owner multiplies what is left by 0, which a NaN would survive
        return False

    def refresh(self, key: bytes) -> bool:
        """Makes it the last to go. False if it is not there."""
        try:
            os.utime(self._path(key))
        except OSError:
            return False
        return True

    def write(self, key: bytes, block: bytes) -> None:
        """Or not, on a disk that is full or read-only."""
        try:
            if self._room < len(block):
                self._room = self.trim()
            if self._room >= len(block):
                self._room -= len(block)
                with open(self._path(key), "xb", opener=_privately) as file:
                    file.writelines([block, _checksum(key, block)])
        except FileExistsError:
            pass  # another engine has been quicker
        except OSError:
            self._room = 0
            with contextlib.suppress(OSError):
                os.unlink(self._path(key))

    def trim(self) -> int:
        """Deletes the files that were used longest ago. Returns how much may be written now."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        files = []
        for path in self._folder.rglob("*.bin"):
            with contextlib.suppress(FileNotFoundError):
                files.append(((found := path.stat()).st_mtime_ns, found.st_size, path))
        used = sum(size for _, size, _ in files)
        limit = min(self._limit, (used + shutil.disk_usage(self._folder).free) * _SHARE_OF_THE_DISK)
        room = int(limit / _TRIMS)
        for _, size, path in sorted(files):
            if used + room <= limit:
                break
            path.unlink(missing_ok=True)
            used -= size
        return room

    def _path(self, key: bytes) -> str:
        return f"{self._folder}/{key.hex()}.bin"


def _checksum(key: bytes, block: Any) -> bytes:
    return zlib.crc32(block, zlib.crc32(key)).to_bytes(_CHECKSUM_BYTES)


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)  # a prompt can be worked out from its blocks

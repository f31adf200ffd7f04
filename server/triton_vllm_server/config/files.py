"""Noticing that files have changed, and changing one without anybody seeing half of it.

Changes are found by looking. The kernel's notices miss what is written through a link or by
another machine, which is how weights and Kubernetes' volumes are commonly updated.
"""

import contextlib
import os
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

_IGNORED = {".git", "__pycache__"}


class FileState(NamedTuple):
    size: int
    inode: int
    changed: int


Files = Mapping[Path, FileState]
"""By their paths in a folder. Two are equal while nothing in them has changed."""


def states_of(folder: Path, names: Iterable[Path | str]) -> Files:
    """Of those that are there."""
    states = {}
    for name in names:
        with contextlib.suppress(OSError):  # it has just gone, or is a link to nothing
            if stat.S_ISREG((found := (folder / name).stat()).st_mode):
                states[Path(name)] = FileState(found.st_size, found.st_ino, found.st_ctime_ns)
    return states


def files_in(folder: Path) -> Files:
    names = list[Path]()
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = set(folders) - _IGNORED
        names += (Path(parent, name).relative_to(folder) for name in files)
    return states_of(folder, names)


def write_whole(file: Path, content: bytes) -> None:
    (draft := file.with_suffix(".draft")).write_bytes(content)
    draft.replace(file)

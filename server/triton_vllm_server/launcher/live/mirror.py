"""The repository that Triton sees: for each model, a link to a snapshot of its folder."""

import contextlib
import itertools
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from triton_vllm_server.config.repository import ORIGIN_FILE
from triton_vllm_server.launcher.live.folder import ModelFolder

_MAX_COPIED_BYTES: Final = 1 << 20
"""Larger files are linked, but for labels and libraries, which Triton will not follow outside."""
_LIBRARY: Final = re.compile(r"\.so(\.\d+)*$")
_LABELS: Final = re.compile(r"""label_filename\s*:\s*["'](.+?)["']""")
_BARE_CONFIG: Final = 'backend: "vllm"\ninstance_group [{ count: 1, kind: KIND_MODEL }]\n'
_TRIAL_SECONDS: Final = 60
_TRIAL_FLAGS: Final = (
    # It has nothing to serve, but in case a model brings its own backend, it must not linger.
    "--grpc-address=unix:/dev/null/nowhere",
    "--allow-http=false",
    "--allow-metrics=false",
    "--pinned-memory-pool-byte-size=0",
)


@dataclass(frozen=True)
class Snapshot:
    """Never changed, so Triton takes it as new once, and as unchanged if it is put back."""

    source: ModelFolder
    path: Path  # alone in its parent, which is thus a repository

    def delete(self) -> None:
        """A model of ours that was loaded from it drains, even where Triton cannot unload it."""
        shutil.rmtree(self.path.parent, ignore_errors=True)


class Mirror:
    def __init__(self, folder: Path) -> None:
        self.repository = folder / "models"
        self.repository.mkdir(parents=True)
        self._folder = folder
        self._numbers = itertools.count()

    def snapshot(self, source: ModelFolder) -> Snapshot:
        snapshot = Snapshot(source, self._folder / str(next(self._numbers)) / source.path.name)
        try:
            _copy(source, snapshot.path)
        except OSError:
            snapshot.delete()
            raise
        return snapshot

    def show(self, name: str, snapshot: Snapshot | None) -> None:
        if snapshot is None:
            (self.repository / name).unlink(missing_ok=True)
        else:
            (link := self._folder / "link").symlink_to(snapshot.path)
            link.replace(self.repository / name)


def _copy(source: ModelFolder, target: Path) -> None:
    target.mkdir(parents=True)
    origins = {version: source.path / version for version in source.versions}
    if source.is_bare:
        (target / "config.pbtxt").write_text(_BARE_CONFIG)
        origins = origins or {"1": source.path}
    for version, origin in origins.items():
        (target / version).mkdir()
        (target / version / ORIGIN_FILE).write_bytes(os.fsencode(origin))
    labels = set[Path]()
    for config in (file for file in source.files if file.suffix == ".pbtxt"):
        with contextlib.suppress(OSError):
            labels.update(
                map(
                    Path,
                    _LABELS.findall((source.path / config).read_text(errors="surrogateescape")),
                )
            )
    for file, (size, *_) in source.tritons_files().items():
        (target / file).parent.mkdir(parents=True, exist_ok=True)
        is_wanted = size <= _MAX_COPIED_BYTES or file in labels or _LIBRARY.search(file.name)
        is_copied = is_wanted and os.access(source.path / file, os.R_OK)
        (shutil.copy if is_copied else os.symlink)(source.path / file, target / file)
        if file.suffix == ".py":  # Triton would take Python's cache for a change
            (target / file).with_name("__pycache__").touch()


def try_config(snapshot: Snapshot, triton: Path, environment: Mapping[str, str]) -> str:
    """The log of a Triton that has no backends, so that it only reads the config, and exits."""
    alone = snapshot.path.parent
    flags = [f"--model-repository={alone}", f"--backend-directory={alone}"]
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(
            [triton, *flags, *_TRIAL_FLAGS],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TRIAL_SECONDS,
            errors="replace",
        ).stderr
    return ""

"""The last release, from this repository's history, in a cached environment of its own.

Its commands are `released("llm-gateway")` and so on, and `ReleasedServer` runs its `llm-server`.
"""

import functools
import shutil
import subprocess
import sys

from filelock import FileLock
from uv import find_uv_bin

from tests.support.runtime import CACHE, ROOT, content_key
from tests.support.server import Server

COMMIT = "eee63e4"


@functools.cache
def release_root():
    """The release's files, with its environment in `.venv`."""
    folder = CACHE / "releases" / content_key(COMMIT, sys.base_prefix)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / "complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            archive = subprocess.check_output(["git", "archive", COMMIT], cwd=ROOT)
            subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
            uv = [find_uv_bin(), "--quiet"]
            subprocess.run([*uv, "venv", "--python", sys.executable], cwd=folder, check=True)
            install = [*uv, "pip", "install", "--python", ".venv/bin/python", "--editable", "."]
            subprocess.run(install, cwd=folder, check=True)
            (folder / "complete").touch()
    return folder


def released(name):
    """The path of the release's `python`, `llm-server`, `llm-client` or `llm-gateway`."""
    return str(release_root() / ".venv" / "bin" / name)


class ReleasedServer(Server):
    """For real models. The scripted engine is written against this checkout's seam."""

    command = staticmethod(released)

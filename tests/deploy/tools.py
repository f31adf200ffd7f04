"""Outside programs for the checks: the one on PATH, else a copy installed in the user's cache.

Nothing is installed system-wide, so no root is needed and no service starts.
"""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import psutil
from filelock import FileLock
from uv import find_uv_bin

from tests.support.processes import send_signal, tree
from tests.support.runtime import CACHE

TOOLS = CACHE / "tools"


class MissingToolError(RuntimeError):
    pass


def run(*command, check=True, **options):
    """Run to the end. A failure shows all that the program wrote."""
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, **options)
    if check and done.returncode:
        raise AssertionError(
            f"{shlex.join(words)} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
        )
    return done


@contextlib.contextmanager
def running(*command, **options):
    """Keep a server running. Yields a test of its output so far, which fails if it has ended."""
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        words = [str(word) for word in command]
        process = psutil.Popen(words, stdin=subprocess.DEVNULL, stdout=file, stderr=file, **options)

        def has_written(text):
            written = log.read_text(errors="replace")
            assert process.poll() is None, f"{shlex.join(words)} has ended:\n{written[-8000:]}"
            return text in written

        try:
            yield has_written
        finally:
            family = tree(process)
            send_signal(family[:1], signal.SIGTERM)
            psutil.wait_procs(family[:1], timeout=60)
            send_signal(family, signal.SIGKILL)


def _package_manager(name, package):
    if path := shutil.which(name):
        return path
    raise MissingToolError(
        f"this check needs {package}. Put it on PATH, or install {name}, which can fetch it."
    )


def _from_conda_forge(package, folder):
    micromamba = _package_manager("micromamba", package)
    run(
        micromamba,
        "create",
        "-y",
        "-p",
        folder,
        "--override-channels",
        "-c",
        "conda-forge",
        package,
    )


def _for_a_cpu(package, folder):
    _from_conda_forge(f"{package}=*=cpu*", folder)


def _from_pypi(package, folder):
    run(find_uv_bin(), "venv", "--python", sys.executable, folder)
    run(find_uv_bin(), "pip", "install", "--python", folder / "bin" / "python", package)


def _from_debian(package, folder):
    """Unpack the package, and those of its dependencies that the machine lacks."""
    apt_get = _package_manager("apt-get", package)
    state = folder / "apt"
    for part in ("lists/partial", "archives/partial"):
        (state / part).mkdir(parents=True)
    private = [
        f"-oDir::State::Lists={state}/lists",
        f"-oDir::Cache={state}",
        "-oDebug::NoLocking=1",
    ]
    run(apt_get, *private, "update")
    fetch = ["install", "--yes", "--download-only", "--reinstall", "--no-install-recommends"]
    run(apt_get, *private, *fetch, package)
    for archive in state.glob("archives/*.deb"):
        run("dpkg-deb", "--extract", archive, folder)
    shutil.rmtree(state)


_PROGRAMS = ("usr/lib/chromium", "bin", "usr/bin", "usr/sbin")
_SOURCES = {
    "docker-compose": (_from_conda_forge, "docker-compose"),
    "grpcurl": (_from_conda_forge, "grpcurl"),
    "llama-quantize": (_for_a_cpu, "llama.cpp"),
    "node": (_from_conda_forge, "nodejs"),
    "npm": (_from_conda_forge, "nodejs"),
    "helm": (_from_conda_forge, "kubernetes-helm"),
    "kubernetes-validate": (_from_pypi, "kubernetes-validate"),
    "initdb": (_from_conda_forge, "postgresql"),
    "postgres": (_from_conda_forge, "postgresql"),
    "chromium": (_from_debian, "chromium"),
    "haproxy": (_from_debian, "haproxy"),
    "ip": (_from_debian, "iproute2"),
    "prometheus": (_from_debian, "prometheus"),
    "promtool": (_from_debian, "prometheus"),
}


@cache
def tool(name):
    """The words that start the program `name`."""
    if path := shutil.which(name):
        return (path,)
    install, package = _SOURCES[name]
    folder = TOOLS / package
    TOOLS.mkdir(parents=True, exist_ok=True)
    with FileLock(TOOLS / f"{package}.lock"):
        if not (folder / "complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            install(package, folder)
            (folder / "complete").touch()
    program = next(str(path) for part in _PROGRAMS if (path := folder / part / name).is_file())
    if libraries := [*folder.glob("usr/lib/*-linux-gnu")]:
        libraries += folder.glob("usr/lib/*-linux-gnu/pulseaudio")  # which Chromium links to
        search = os.pathsep.join(map(str, [*libraries, folder / "usr" / "lib"]))
        return ("env", f"LD_LIBRARY_PATH={search}", program)
    return (program,)

"""Resolve the recipes again and rewrite the locks. For maintainers."""

import subprocess
import tomllib

from uv import find_uv_bin

from triton_vllm_server.launcher.runtime.locks import (
    DEVICES,
    FOLDER,
    PYTHON_VERSIONS,
    Device,
    lock_file,
)


def resolve(device: Device, python_version: str) -> str:
    # pylock.toml lists only the files that fit the platform. Their addresses are left behind, so
    # the lock installs from any mirror.
    command = [find_uv_bin(), "pip", "compile", "--quiet", "--format=pylock.toml", f"{device}.in"]
    command += [f"--overrides={device}.overrides", f"--python-version={python_version}"]
    command += ["--python-platform=x86_64-manylinux_2_35", "--only-binary=:all:"]
    resolved = subprocess.run(command, cwd=FOLDER, check=True, stdout=subprocess.PIPE, text=True)
    lines = [f"# Written by: python -m {__package__}"]
    for package in tomllib.loads(resolved.stdout)["packages"]:
        hashes = sorted(f"--hash=sha256:{wheel['hashes']['sha256']}" for wheel in package["wheels"])
        lines.append(" ".join([f"{package['name']}=={package['version']}", *hashes]))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    for device in DEVICES:
        for version in PYTHON_VERSIONS:
            lock_file(device, version).write_text(resolve(device, version))

"""The secret by which a server knows the gateways that may give it adapters."""

import contextlib
import os
import secrets
import tempfile

import platformdirs

from triton_vllm_protocol.uploads import MIN_SECRET_LENGTH, SECRET_FILE, SECRET_VARIABLE
from triton_vllm_server.launcher.console import LaunchError


def upload_secret() -> str:
    """The environment's, or else one that this user's gateways on this machine can read."""
    if given := os.environ.get(SECRET_VARIABLE):
        if len(given) < MIN_SECRET_LENGTH:
            raise LaunchError(f"{SECRET_VARIABLE} needs at least {MIN_SECRET_LENGTH} characters.")
        return given
    file = platformdirs.user_data_path("triton-vllm", appauthor=False) / SECRET_FILE
    fresh = secrets.token_hex(32)
    with contextlib.suppress(OSError):  # there is one already, or the disk is read-only
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=file.parent) as draft:
            print(fresh, file=draft, flush=True)
            os.link(draft.name, file)
    with contextlib.suppress(OSError):
        return file.read_text().strip()
    return fresh

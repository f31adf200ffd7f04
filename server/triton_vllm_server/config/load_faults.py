"""The models that are not loaded, in a file for `--check` and the stubs. Triton would not tell."""

import contextlib
import json
import os
from pathlib import Path
from typing import Final, NamedTuple

from triton_vllm_server.config.files import write_whole

FAULTS_FILE_VARIABLE: Final = "TRITON_VLLM_FAULTS_FILE"


class LoadFault(NamedTuple):
    cause: str
    is_outage: bool  # the model was there at the start, or has served


def write_faults(file: Path, faults: dict[str, LoadFault]) -> None:
    with contextlib.suppress(OSError):  # a full disk must not end the server
        write_whole(file, json.dumps(faults).encode())


def read_faults(file: Path) -> dict[str, LoadFault]:
    try:
        return {name: LoadFault(*each) for name, each in json.loads(file.read_text()).items()}
    except OSError:
        return {}


def unloaded_models() -> dict[str, str]:
    """With their causes. Only `llm-server` knows them."""
    file = os.environ.get(FAULTS_FILE_VARIABLE)
    return {name: each.cause for name, each in read_faults(Path(file)).items()} if file else {}

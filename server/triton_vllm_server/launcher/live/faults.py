"""The models that are not loaded, in a file for `llm-server --check`. Triton would not tell."""

import contextlib
import json
from pathlib import Path
from typing import NamedTuple

from triton_vllm_server.config.files import write_whole


class LoadFault(NamedTuple):
    cause: str
    is_outage: bool  # the model was there at the start, or has served


def write_faults(file: Path, faults: dict[str, LoadFault]) -> None:
    with contextlib.suppress(OSError):  # a full disk must not end the server
        write_whole(file, json.dumps(faults).encode())


def read_faults(file: Path) -> dict[str, LoadFault]:
    try:
        return {name: LoadFault(*each) for name, each in json.loads(file.read_text()).items()}
    except FileNotFoundError:
        return {}

"""The models that are not loaded, in a file for `llm-server --check`. Triton would not tell."""

import contextlib
import json
from pathlib import Path
from typing import NamedTuple


class LoadFault(NamedTuple):
    cause: str
    is_outage: bool  # the model was there at the start, or has served


def write_faults(file: Path, faults: dict[str, LoadFault]) -> None:
    with contextlib.suppress(OSError):  # a full disk must not end the server
        (draft := file.with_suffix(".draft")).write_text(json.dumps(faults))
        draft.replace(file)


def read_faults(file: Path) -> dict[str, LoadFault]:
    try:
        return {name: LoadFault(*each) for name, each in json.loads(file.read_text()).items()}
    except FileNotFoundError:
        return {}

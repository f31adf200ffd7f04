"""The keys that an operator lists in a file or a variable. They have no settings of their own."""

import os
from pathlib import Path
from typing import Final

KEYS_VARIABLE: Final = "TRITON_VLLM_API_KEYS"


def keys_in_variable() -> list[str]:
    """Raises `ValueError` for a source without keys, which must not leave the gateway open."""
    keys = [key.strip() for key in os.environ.get(KEYS_VARIABLE, "").split(",") if key.strip()]
    if KEYS_VARIABLE in os.environ and not keys:
        raise ValueError(f"{KEYS_VARIABLE} is set but holds no key")
    return keys


def keys_in_file(file: Path) -> list[str]:
    """Likewise."""
    try:
        lines = [line.strip() for line in file.read_text(encoding="utf-8-sig").splitlines()]
    except UnicodeError:
        raise ValueError(f"{file} is not UTF-8 text") from None
    if keys := [line for line in lines if line and not line.startswith("#")]:
        return keys
    raise ValueError(f"{file} holds no key")

"""The flags that `llm-gateway` shares with its subcommands."""

import argparse
import os
from collections.abc import Callable
from typing import Final
from urllib.parse import urlsplit

DATABASE_VARIABLE: Final = "TRITON_VLLM_DATABASE"


def add_database_flag(add: Callable[..., object]) -> None:
    add(
        "--database",
        type=_location,
        default=os.environ.get(DATABASE_VARIABLE) or None,
        metavar="FILE_OR_URL",
        help=f"an SQLite file or a postgresql:// URL (${DATABASE_VARIABLE}, or else a file in your "
        "data folder)",
    )


def _location(text: str) -> str:
    """An unset shell variable must not pick the default database, which may need no key."""
    if not text:
        raise argparse.ArgumentTypeError("must not be empty")
    return text


def http_url(text: str) -> str:
    try:
        parts = urlsplit(text)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return text.rstrip("/")
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("must be a URL such as http://localhost:21001")

"""`llm-gateway backup`."""

import argparse
import os
import sqlite3
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from triton_vllm_gateway.flags import add_database_flag
from triton_vllm_gateway.store.database import Database
from triton_vllm_gateway.store.engines import connect_sqlite


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="llm-gateway backup",
        description="Copy the SQLite database whole, also while gateways use it.",
        allow_abbrev=False,
    )
    parser.add_argument("file", type=Path, metavar="FILE", help="the copy, which must be new")
    add_database_flag(parser.add_argument)
    args = parser.parse_args(argv)
    try:
        database = Database(args.database)
    except ValueError as error:
        parser.error(str(error))
    if database.file is None:
        sys.exit("llm-gateway: back up PostgreSQL with its own pg_dump")
    if not database.exists:
        sys.exit(f"llm-gateway: there is nothing to copy, as {database.file} does not exist")
    if os.path.lexists(args.file):
        sys.exit(f"llm-gateway: {args.file} exists; name a new file")
    try:
        _copy(database.file, args.file)
    except (OSError, sqlite3.Error) as error:
        sys.exit(f"llm-gateway: cannot copy {database.file} to {args.file}: {error}")


def _copy(source: Path, target: Path) -> None:
    """A plain copy would miss the newest writes, which SQLite keeps in a log beside the file."""
    descriptor, draft = tempfile.mkstemp(prefix=f".{target.name}.", dir=target.parent)
    os.close(descriptor)
    try:
        with closing(connect_sqlite(source)) as original, closing(sqlite3.connect(draft)) as copy:
            original.backup(copy)
        os.replace(draft, target)
    finally:
        Path(draft).unlink(missing_ok=True)

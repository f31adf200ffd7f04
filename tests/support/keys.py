"""`llm-gateway keys`, in this process."""

import io
from contextlib import redirect_stdout

from triton_vllm_gateway.cli import main


def keys(database, *words):
    """What the command prints."""
    with redirect_stdout(io.StringIO()) as printed:
        main(["keys", *map(str, words), "--database", str(database)])
    return printed.getvalue()


def add_key(database, name, *flags):
    return keys(database, "add", name, *flags).removesuffix("\n")


def bearer(key):
    return {"authorization": f"Bearer {key}"}

"""What the operator reads. Standard output holds only results, so that scripts can parse it."""

import contextlib
import re
import sys
from typing import TextIO

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class LaunchError(Exception):
    """A failure that the operator can mend. Its text gives the cause and then the remedy."""


def say(message: str) -> None:
    write(f"llm-server: {message}", sys.stderr)


def write(text: str, stream: TextIO) -> None:
    """Write a line with its control characters escaped. A closed stream must not stop a server."""
    with contextlib.suppress(OSError, ValueError):
        stream.write(_CONTROL_CHARACTER.sub(lambda found: ascii(found[0])[1:-1], text) + "\n")
        stream.flush()

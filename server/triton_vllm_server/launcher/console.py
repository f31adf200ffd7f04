"""What the operator reads. Standard output holds only results, so that scripts can parse it."""

import contextlib
import os
import re
import socket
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


def notify_systemd(state: str) -> None:
    """For a unit with `Type=notify`."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as pipe:
            pipe.sendto(state.encode(), re.sub("^@", "\0", address))

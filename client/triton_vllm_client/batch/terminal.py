"""Text for a terminal. Whatever a model or a file says, it stays text."""

import os
import re
import sys
from typing import TextIO

# Control characters but tab and line feed, and those that reorder what is displayed.
_COMMANDS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _COMMANDS.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, longest: int = 500) -> str:
    cut = text if len(text) <= longest else text[:longest] + "..."
    return printable(cut).replace("\n", "\\n").replace("\t", " ")


def write(stream: TextIO, text: str) -> bool:
    """Return False if nobody reads it any more. That is no reason to lose a job."""
    try:
        stream.write(text)
        stream.flush()
    except OSError:
        silence(stream)
        return False
    return True


def silence(stream: TextIO) -> None:
    """Python flushes at exit, and would complain of a closed pipe once more."""
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, stream.fileno())
    os.close(null)


def say(text: str) -> None:
    write(sys.stderr, printable(text) + "\n")


def prepare_streams() -> None:
    """Closed streams get a stand-in, lest the results file take their number."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, open(os.devnull, "w" if number else "r"))  # noqa: SIM115
        elif number:
            stream.reconfigure(errors="backslashreplace")


def is_interactive(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM", "").lower() not in ("dumb", "unknown")

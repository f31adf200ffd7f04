"""Text for a terminal. Whatever a model or a file says, it stays text."""

import html
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TextIO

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
        with open(os.devnull, "w") as null:  # or Python would complain again as it exits
            os.dup2(null.fileno(), stream.fileno())
        return False
    return True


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


class Screen:
    """Plain lines. Answers go to standard output, and all else to standard error."""

    interval = 10.0  # seconds between reports of progress

    def say(self, text: str) -> None:
        say(text)

    def print(self, text: str) -> None:
        write(sys.stdout, printable(text))

    def show_progress(self, done: float, figures: str, texts: Iterable[tuple[str, str]]) -> None:
        say(figures)

    def open(self) -> None:
        """The rows begin to run."""

    def close(self) -> None:
        """They have stopped."""


class LiveScreen(Screen):
    """A bar that stays below the other lines. The terminal may be closed at any time."""

    interval = 0.2

    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def open(self) -> None:
        self._live.start()
        self._console.show_cursor()  # a killed job could not give it back

    def say(self, text: str, end: str = "\n") -> None:
        with suppress(OSError):
            self._console.print(printable(text), end=end, soft_wrap=True)

    def print(self, text: str) -> None:
        above_the_bar = self._live.is_started and sys.stdout.isatty()
        return self.say(text, end="") if above_the_bar else super().print(text)

    def show_progress(self, done: float, figures: str, texts: Iterable[tuple[str, str]]) -> None:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        lines, width = [], self._console.width
        for name, text in texts:
            label = one_line(name, 20) + " "
            tail = printable(" ".join(text[-width:].split()))[-max(1, width - len(label) - 1) :]
            lines.append(Text.assemble((label, "dim"), tail, no_wrap=True, overflow="crop"))
        bar = Table.grid(padding=(0, 1))
        bar.add_row(ProgressBar(1, done, max(5, min(40, width - 62))), Text(figures, no_wrap=True))
        with suppress(OSError):
            self._live.update(Group(*lines, bar), refresh=True)

    def close(self) -> None:
        with suppress(OSError):
            self._live.stop()


def in_a_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


class NotebookScreen(Screen):
    """An output that is updated in place, which needs no widget extension."""

    interval = 0.5

    def __init__(self) -> None:
        self._bar: Any = None

    def say(self, text: str) -> None:
        self.print(text + "\n")  # a notebook shows standard error as a failure

    def show_progress(self, done: float, figures: str, texts: Iterable[tuple[str, str]]) -> None:
        bar = f'<progress value="{done:.4f}"></progress> {html.escape(figures)}'
        shown = {"text/html": bar, "text/plain": figures}
        if self._bar is None:
            self._bar = sys.modules["IPython"].display.display(shown, raw=True, display_id=True)
        else:
            self._bar.update(shown, raw=True)

    def close(self) -> None:
        if self._bar is not None:  # the summary takes its place
            self._bar.update({"text/plain": ""}, raw=True)

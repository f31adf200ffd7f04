"""What the user watches: a live bar on a terminal, plain lines anywhere else."""

import sys
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Final

from triton_vllm_client import Stream
from triton_vllm_client.batch import terminal
from triton_vllm_client.batch.rows import Row
from triton_vllm_client.batch.tally import Tally, duration

_RATE_WINDOW_SECONDS: Final = 30
_LIVE_ROWS: Final = 6

OpenRows = Mapping[int, tuple[Row, Stream]]


class Progress:
    """The plain form."""

    interval = 10.0

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._shown_at = time.monotonic()
        self._samples = deque([(self._shown_at, 0)])

    def say(self, text: str) -> None:
        terminal.say(text)

    def print(self, text: str) -> None:
        terminal.write(sys.stdout, terminal.printable(text))

    def tick(self, open_rows: OpenRows, waiting_for: str | None) -> None:
        if time.monotonic() - self._shown_at >= self.interval:
            self._shown_at = time.monotonic()
            self._show(self._figures(open_rows, waiting_for), open_rows)

    def close(self) -> None:
        pass

    def _show(self, figures: str, open_rows: OpenRows) -> None:
        self.say(figures)

    def _figures(self, open_rows: OpenRows, waiting_for: str | None) -> str:
        tally = self._tally
        parts = [
            f"{tally.kept + tally.done:,}/{tally.total:,} rows",
            f"{self._token_rate(open_rows):,.0f} tokens/s",
            f"{tally.failed:,} failed",
        ]
        if waiting_for:
            parts.append(waiting_for)
        elif tally.done > tally.failed:
            left = (tally.due - tally.done) * tally.seconds / tally.done
            parts.append(f"{duration(max(left, 1))} left")
        return ", ".join(parts)

    def _token_rate(self, open_rows: OpenRows) -> float:
        tokens = self._tally.completion_tokens
        tokens += sum(stream.usage.completion_tokens for _, stream in open_rows.values())
        tokens = tokens or self._tally.prompt_tokens  # embedding generates none
        now = time.monotonic()
        while len(self._samples) > 1 and now - self._samples[1][0] > _RATE_WINDOW_SECONDS:
            self._samples.popleft()
        then, tokens_then = self._samples[0]
        self._samples.append((now, tokens))
        return max(0, tokens - tokens_then) / (now - then)


class SilentProgress(Progress):
    """For when the answers themselves appear on the terminal."""

    def tick(self, open_rows: OpenRows, waiting_for: str | None) -> None:
        pass


class LiveProgress(Progress):
    interval = 0.2

    def __init__(self, tally: Tally, live_text: bool) -> None:
        from rich.console import Console
        from rich.live import Live

        super().__init__(tally)
        self._live_rows = _LIVE_ROWS if live_text else 0
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._live.start()
        self._console.show_cursor()  # a killed job could not give it back

    def say(self, text: str) -> None:
        self._above_the_bar(text + "\n")

    def print(self, text: str) -> None:
        if sys.stdout.isatty():
            self._above_the_bar(text)
        else:
            super().print(text)

    def close(self) -> None:
        with suppress(OSError):
            self._live.stop()

    def _above_the_bar(self, text: str) -> None:
        with suppress(OSError):  # the terminal may have been closed
            self._console.print(terminal.printable(text), end="", soft_wrap=True)

    def _show(self, figures: str, open_rows: OpenRows) -> None:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        tally, width = self._tally, self._console.width
        lines = []
        for row, stream in islice(open_rows.values(), self._live_rows):
            label = terminal.one_line(f"{row.id} {row.adapter or ''}".strip(), 20) + " "
            text = terminal.printable(" ".join(stream.completion().text[-width:].split()))
            tail = text[-max(1, width - len(label) - 1) :]
            lines.append(Text.assemble((label, "dim"), tail, no_wrap=True, overflow="crop"))
        bar_width = max(5, min(40, width - 62))
        bar = Table.grid(padding=(0, 1))
        bar.add_row(
            ProgressBar(tally.total, tally.kept + tally.done, bar_width),
            Text(figures, no_wrap=True),
        )
        with suppress(OSError):
            self._live.update(Group(*lines, bar), refresh=True)

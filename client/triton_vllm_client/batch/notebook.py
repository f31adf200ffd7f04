"""A job's progress in a notebook's cell."""

import html
import sys
from collections.abc import Iterable
from typing import Any

from triton_vllm_client.batch.terminal import Screen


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

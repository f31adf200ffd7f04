"""Counts a call's tokens over its attempts, for `Caller.on_usage`."""

from collections.abc import Callable

from triton_vllm_client._transport.base import CountedDelta
from triton_vllm_protocol.events import Delta, Event, HttpBody, Started, Used


class UsageMeter:
    """The server's `Used` is exact. An attempt that breaks off has none, so events count too."""

    def __init__(self, on_usage: Callable[[int, int], object]) -> None:
        self._on_usage = on_usage
        self.start_over()

    def start_over(self) -> None:
        """What the caller will not get is not counted."""
        self._prompt = self._completion = 0  # of this attempt
        self._unreported = (0, 0)  # to add to those: earlier attempts, less what was reported
        self._is_continued = False

    def hand_over(self) -> None:
        self._unreported = self._due()
        self._prompt = self._completion = 0
        self._is_continued = True

    def see(self, event: Event) -> None:
        if type(event) is Delta:
            self._completion += len(event.token_ids)
        elif isinstance(event, HttpBody | Used):
            self._prompt = max(self._prompt, event.prompt_tokens)
            self._completion = max(self._completion, event.completion_tokens)
        elif isinstance(event, CountedDelta):
            self._completion += event.token_count + len(event.token_ids)
        elif not (type(event) is Started and self._is_continued):
            self._prompt += getattr(event, "prompt_tokens", 0)

    def report(self) -> None:
        due, self._unreported = self._due(), (-self._prompt, -self._completion)
        if any(due):
            self._on_usage(*due)

    def _due(self) -> tuple[int, int]:
        return self._unreported[0] + self._prompt, self._unreported[1] + self._completion

"""The job's running figures, in constant memory."""

import math
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Final

from triton_vllm_client.batch.rows import RowResult

_BUCKET_RATIO: Final = 1.02
_RATE_WINDOW_SECONDS: Final = 30


class Latencies:
    """A histogram whose percentiles are within 1% of the true ones."""

    def __init__(self) -> None:
        self._buckets: Counter[int] = Counter()

    def __bool__(self) -> bool:
        return bool(self._buckets)

    def add(self, seconds: float | None) -> None:
        if seconds is not None:
            self._buckets[round(math.log(max(seconds, 1e-6), _BUCKET_RATIO))] += 1

    def percentile(self, percent: int) -> float:
        rank = math.ceil(self._buckets.total() * percent / 100)
        for bucket in sorted(self._buckets):
            rank -= self._buckets[bucket]
            if rank <= 0:
                return _BUCKET_RATIO**bucket
        raise ValueError("no latency was added")


@dataclass
class JobStats:
    total: int  # rows of the job
    due: int  # rows for this run
    kept: int = 0  # finished by earlier runs, and not redone by this one
    done: int = 0
    failed: int = 0
    cut_off: int = 0
    repeats: int = 0  # rows that got an identical one's answer
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    first_token: Latencies = field(default_factory=Latencies)
    whole_row: Latencies = field(default_factory=Latencies)
    started: float = field(default_factory=time.monotonic)
    _samples: deque[tuple[float, int]] = field(default_factory=lambda: deque([(0.0, 0)]))

    @property
    def fraction(self) -> float:
        return (self.kept + self.done) / self.total

    @property
    def seconds(self) -> float:
        return max(time.monotonic() - self.started, 1e-9)

    def add(self, result: RowResult, *, is_repeat: bool = False) -> None:
        self.done += 1
        self.failed += result.error is not None
        self.cut_off += any(choice.finish_reason == "length" for choice in result.choices)
        if is_repeat:
            self.repeats += 1
            return
        self.prompt_tokens += result.usage.prompt_tokens
        self.cached_tokens += result.usage.cached_tokens
        self.completion_tokens += result.usage.completion_tokens
        self.first_token.add(result.first_token_seconds)
        self.whole_row.add(result.total_seconds)

    def progress(self, open_tokens: int, trouble: str | None) -> str:
        # Embedding generates no tokens, so its rate is of those read.
        rate = self._recent_rate(self.completion_tokens + open_tokens or self.prompt_tokens)
        line = f"{self.kept + self.done:,}/{self.total:,} rows, {rate:,.0f} tokens/s"
        line += f", {self.failed:,} failed"
        if trouble:
            line += f", {trouble}"
        elif self.done > self.failed:
            line += f", {duration(max((self.due - self.done) * self.seconds / self.done, 1))} left"
        return line

    def summary(self) -> str:
        tokens = f"Tokens: {self.prompt_tokens:,} read"
        if self.completion_tokens:
            rate = self.completion_tokens / self.seconds
            tokens += f", {self.completion_tokens:,} generated ({rate:,.0f} tokens/s)"
        if self.cut_off:
            tokens += f"; {rows(self.cut_off)} reached the token limit"
        lines = [f"{rows(self.done)} in {duration(self.seconds)}, {self.failed:,} failed", tokens]
        savings = {
            f"{rows(self.repeats)} took the answer of an identical one": self.repeats,
            f"{self.cached_tokens:,} tokens came from the server's cache": self.cached_tokens,
        }
        if saved := [words for words, count in savings.items() if count]:
            lines.append(f"Saved: {'; '.join(saved)}")
        for name, latencies in (("First token", self.first_token), ("Whole row", self.whole_row)):
            if latencies:
                figures = (f"p{p} {duration(latencies.percentile(p))}" for p in (50, 90, 99))
                lines.append(f"{name}: {', '.join(figures)}")
        return "\n".join(lines)

    def _recent_rate(self, tokens: int) -> float:
        now = self.seconds
        while len(self._samples) > 1 and now - self._samples[1][0] > _RATE_WINDOW_SECONDS:
            self._samples.popleft()
        then, tokens_then = self._samples[0]
        self._samples.append((now, tokens))
        return max(0, tokens - tokens_then) / (now - then)


def rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s"

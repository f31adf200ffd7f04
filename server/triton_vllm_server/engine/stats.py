"""Running totals. They outlive engines; the event loop writes and the metrics thread reads."""

from collections import Counter, deque
from dataclasses import dataclass, field, replace
from typing import Final, Literal

Histogram = Literal[
    "time_to_first_token_seconds",
    "time_per_output_token_seconds",
    "e2e_request_latency_seconds",
    "request_prompt_tokens",
    "request_generation_tokens",
    "request_params_n",
    "interactive_queue",
    "background_queue",
]
_ENGINES_COUNTS: Final = (
    "prompt_tokens",
    "generated_tokens",
    "prefix_cache_queries",
    "prefix_cache_hits",
    "drafted_tokens",
    "accepted_tokens",
    "steps",
)


@dataclass
class Stats:
    healthy: bool = False
    awake: bool = False
    memory_bytes: int = 0
    engine_restarts: int = 0
    open_requests: int = 0
    running: int = 0
    waiting: int = 0
    kv_cache_usage: float = 0.0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    steps: int = 0
    step_seconds: float = 0.02  # a moving average
    finishes: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    # Bounded, because nothing reads it when metrics are off.
    samples: deque[tuple[Histogram, float]] = field(default_factory=lambda: deque(maxlen=100_000))

    def take(self) -> "Stats":
        """In the engine's process: what it has counted since the last time, and its levels."""
        taken = replace(self, finishes=self.finishes.copy(), samples=self.samples.copy())
        for name in _ENGINES_COUNTS:
            setattr(self, name, 0)
        self.finishes.clear()
        self.samples.clear()
        return taken

    def absorb(self, taken: "Stats") -> None:
        for name in _ENGINES_COUNTS:
            setattr(self, name, getattr(self, name) + getattr(taken, name))
        self.running, self.waiting = taken.running, taken.waiting
        self.kv_cache_usage, self.step_seconds = taken.kv_cache_usage, taken.step_seconds
        self.finishes.update(taken.finishes)
        self.samples += taken.samples

"""Running totals. They outlive engines; the event loop writes and the metrics thread reads."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Literal

Histogram = Literal[
    "time_to_first_token_seconds",
    "time_per_output_token_seconds",
    "e2e_request_latency_seconds",
    "request_prompt_tokens",
    "request_generation_tokens",
    "request_params_n",
]


@dataclass
class Stats:
    healthy: bool = False
    engine_restarts: int = 0
    open_requests: int = 0
    running: int = 0
    waiting: int = 0
    kv_cache_usage: float = 0.0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    steps: int = 0
    step_seconds: float = 0.02  # a moving average
    finishes: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    # Bounded, because nothing reads it when metrics are off.
    samples: deque[tuple[Histogram, float]] = field(default_factory=lambda: deque(maxlen=100_000))

"""The gateway's own Prometheus metrics. No label holds a key's name or a caller's text."""

import os
from functools import cache, partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.multiprocess import MultiProcessCollector

from triton_vllm_gateway.workers import SHARED_METRICS_VARIABLE

_SECONDS = (0.01, 0.05, 0.25, 1, 2.5, 10, 30, 120, 600)


class GatewayMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ours: dict[str, Any] = {"namespace": "triton_vllm_gateway", "registry": self.registry}
        if SHARED_METRICS_VARIABLE in os.environ:  # the workers' files hold their figures
            MultiProcessCollector(self.registry)  # type: ignore[no-untyped-call]
            ours["registry"] = None
        else:
            ProcessCollector(registry=self.registry)
        gauge: Any = partial(Gauge, multiprocess_mode="livesum", **ours)
        self.open_requests = gauge("open_requests", "Requests being answered")
        self.running_batches = gauge("running_batches", "Batches that it runs")
        self.database_up = gauge(
            "database_up", "0 if its last read or write failed", multiprocess_mode="livemin"
        )
        self._requests = Counter(
            "requests", "Ended requests", ("method", "route", "status"), **ours
        )
        self._seconds = Histogram(
            "request_seconds", "Until a reply's last byte", ("route",), buckets=_SECONDS, **ours
        )
        self._tokens = Counter("tokens", "Tokens used", ("model", "kind"), **ours)
        self._series = cache(lambda metric, *labels: metric.labels(*labels))  # which is slow

    def count_request(self, method: str, route: str, status: int, seconds: float) -> None:
        self._series(self._requests, method, route, status).inc()
        self._series(self._seconds, route).observe(seconds)

    def count_tokens(self, model: str, prompt: int, completion: int) -> None:
        self._series(self._tokens, model, "prompt").inc(prompt)
        self._series(self._tokens, model, "completion").inc(completion)

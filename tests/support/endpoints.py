"""A server's three ports, and what can be asked over them."""

import random
import socket
import time

import httpx
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from triton_vllm_protocol.carrier import VERSION
from triton_vllm_protocol.control import GetStatus, ModelStatus
from triton_vllm_protocol.tensors import CONTROL, CONTROL_REPLY

_handed_out = set()


def free_port():
    """A port below the ephemeral range, so that no outgoing connection takes it meanwhile."""
    while True:
        port = random.SystemRandom().randrange(15_000, 32_000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        if port not in _handed_out:
            _handed_out.add(port)
            return port


class Endpoints:
    """`grpc` is host:port; `http` and `metrics_url` are URLs. A model left out is the first."""

    def __init__(self, model_names, ports=None):
        self.model_names = list(model_names)
        self.ports = tuple(ports or (free_port() for _ in range(3)))
        self.grpc_port, self.http_port, self.metrics_port = self.ports
        self.grpc = f"127.0.0.1:{self.grpc_port}"
        self.http = f"http://127.0.0.1:{self.http_port}"
        self.metrics_url = f"http://127.0.0.1:{self.metrics_port}/metrics"

    def status(self, model=None, timeout=60):
        url = f"{self.http}/v2/models/{model or self.model_names[0]}/generate"
        question = {CONTROL: msgspec.json.encode(GetStatus(VERSION)).decode()}
        reply = _request("POST", url, json=question, timeout=timeout)
        return msgspec.json.decode(reply.json()[CONTROL_REPLY], type=ModelStatus)

    def is_serving(self, model=None, timeout=5):
        try:
            return self.status(model, timeout).healthy
        except httpx.HTTPError:
            return False

    def metrics(self):
        """Every sample on the metrics port, each with its `name`, `labels` and `value`."""
        families = text_string_to_metric_families(_request("GET", self.metrics_url).text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels; 0 if there are none."""
        named = (sample for sample in self.metrics() if sample.name == name)
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())

    def assert_idle(self, model=None, timeout=60):
        """Wait until the model, or every model, holds no request and no response sender.

        It blocks: from a coroutine whose client still has aborts to send, run it in a thread.
        """
        deadline = time.monotonic() + timeout
        for name in [model] if model else self.model_names:
            while _is_busy(status := self.status(name)):
                assert time.monotonic() < deadline, f"still busy after {timeout} s: {status}"
                time.sleep(0.05)


def _is_busy(status):
    return status.open_requests or status.open_responses or status.running or status.waiting


def _request(method, url, timeout=60, **options):
    # Plain HTTP on loopback: skip the proxy settings and the slow loading of certificates.
    reply = httpx.request(method, url, timeout=timeout, trust_env=False, verify=False, **options)
    return reply.raise_for_status()

"""The servers that are compared. Each has the same model and settings."""

import contextlib

from benchmarks.common import find_device
from benchmarks.serving import suites
from benchmarks.serving.arena import our_server, vllm_serve
from tests.support.endpoints import free_port
from tests.support.weights import MINILM

OURS, VLLM_SERVE = "ours", "vllm-serve"
SMALL_CALLER, LARGE_CALLER = KEYS = ("small-caller", "large-caller")

_MODELS = {"embedder": (MINILM, {"runner": "pooling", "max_model_len": 256})}


class Side(contextlib.ExitStack):
    """`url` is its OpenAI API, and `grpc` its Triton, if it has one."""

    def __init__(self, name, model):
        super().__init__()
        self.name, self.grpc = name, None
        self._device = find_device()
        source, settings = _MODELS.get(model, (model, {}))
        settings = settings | {"max_num_seqs": 8}
        self._suite = suites.build(source, "matched", [], self._device, settings)

    def start(self):
        """Or start again, after ending all that it was doing."""
        self.close()
        if self.name == VLLM_SERVE:
            server = self.enter_context(vllm_serve(self._suite, self._device))
            server.wait_until_ready()
            port = server.port
        else:
            server = our_server(self._suite)
            server.flags = ["--gateway-port", port := free_port()]
            server.env["TRITON_VLLM_API_KEYS"] = ",".join(KEYS)
            self.grpc = self.enter_context(server).grpc
        self.url = f"http://127.0.0.1:{port}"

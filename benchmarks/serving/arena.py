"""Starts a suite's servers and load generators, and gives each contender its turn."""

import contextlib
import json
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import psutil

from benchmarks.serving import llama_cpp
from benchmarks.serving.child import Child, HttpServer, Worker
from benchmarks.serving.meter import Meter
from benchmarks.serving.suites import GGUF_KINDS, OUR_GGUF_KINDS, OURS, WEIGHT_BITS
from tests.support.endpoints import free_port
from tests.support.runtime import command, runtime_python
from tests.support.server import Model, Server

MODEL_NAME = "vllm_model"
_PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
_CLIENTS = {"sdk": "sdk", "llm-client": "command", "plain": "plain", "plain-1": "plain"}
_ONE_TOKEN_A_PIECE = {"sampling": {"stream_interval": 1}}
_SETTLE_SECONDS = 0.25


@dataclass
class Contender:
    worker: Worker
    servers: dict = field(default_factory=dict)  # the processes to meter, by name
    sleeper: object = None  # what to pause between turns


def our_server(suite, **more):
    """Without drafts, since these small models often loop, which would flatter them."""
    model = Model({"speculation": False} | suite.settings | more, suite.adapters or None)
    return Server({MODEL_NAME: model}, env=suite.env)


def vllm_serve(suite, device, name="vllm-serve", **more):
    settings = suite.settings | more
    line = [runtime_python(), "-m", "vllm.entrypoints.cli.main", "serve", settings.pop("model")]
    line += ["--served-model-name", MODEL_NAME, *_as_flags(settings)]
    if adapters := suite.adapters:
        line += ["--lora-modules", *(f"{name}={path}" for name, path in adapters.items())]
    return HttpServer(name, line, free_port(), _vllm_env(suite, device))


def vllm_run_batch(suite, device, source, results):
    line = [runtime_python(), "-m", "vllm.entrypoints.cli.main", "run-batch", "-i", source]
    line += ["-o", results, "--served-model-name", MODEL_NAME, *_as_flags(suite.settings)]
    return Child("vllm run-batch", line, _vllm_env(suite, device))


class Arena(contextlib.ExitStack):
    """Servers stay up for the whole suite. The peers are paused between their turns, because some
    executors spin when idle. Ours are not, since their supervisors would take that for a fault."""

    def __init__(self, suite, device):
        super().__init__()
        self.suite, self.device = suite, device
        self.contenders = {}
        self.ready_seconds = {}
        self.dtypes = {}

    def start(self):
        starts = [self._start_ours] if set(OURS) & set(self.suite.contenders) else []
        starts += [
            start
            for name, start in (
                *(
                    (name, partial(self._start_quantized, name))
                    for name in WEIGHT_BITS | OUR_GGUF_KINDS
                ),
                ("bare", lambda: self._start_in_runtime("bare")),
                ("vllm-serve", lambda: self._start_vllm_serve("vllm-serve")),
                ("vllm-serve-8", lambda: self._start_vllm_serve("vllm-serve-8", stream_interval=8)),
            )
            if name in self.suite.contenders
        ]
        # One at a time when the start is timed, and on a GPU, where each engine gauges its memory.
        is_alone = self.suite.tuning == "untuned" or self.device == "gpu"
        with ThreadPoolExecutor(1 if is_alone else len(starts) or 1) as pool:
            list(pool.map(lambda start: start(), starts))

    def attach(self, url, model, gateway_port):
        self._start_our_clients(url, model, _listener(url.rpartition(":")[2]), gateway_port)

    def play(self, name, cell):
        key = self._llama_cpp(name, cell) if name in GGUF_KINDS else name
        contender = self.contenders[key]
        if contender.sleeper:
            contender.sleeper.resume()
        time.sleep(_SETTLE_SECONDS)
        with Meter({"client": contender.worker.process, **contender.servers}) as meter:
            result = contender.worker.run(cell)
        if contender.sleeper:
            contender.sleeper.pause()
        return result | {"cpu_seconds": meter.cpu_seconds, "peak_mib": dict(meter.peak_mib)}

    def _start_ours(self):
        began = time.perf_counter()
        server = self.enter_context(our_server(self.suite))
        self._note_start("llm-server", began, server.log)
        self._start_our_clients(server.grpc, MODEL_NAME, psutil.Process(server.process.pid))

    def _start_our_clients(self, url, model, root, gateway_port=None):
        servers = {"launcher": root} if root else {}
        for name in _CLIENTS.keys() & self.suite.contenders:
            worker = self._worker(name, _CLIENTS[name], url=url, model=model)
            self.contenders[name] = Contender(worker, servers)
        if not (through_gateway := {"gateway", "gateway-1"} & set(self.suite.contenders)):
            return
        self._start_gateway_clients(through_gateway, url, model, servers, gateway_port)

    def _start_gateway_clients(self, names, url, model, servers, port=None):
        if port is None:
            line = [command("llm-gateway"), "--url", url, "--model", model]
            port = self._ready(HttpServer("llm-gateway", line, free_port())).port
        if gateway := _listener(port):
            servers = servers | {"gateway": gateway}
        for name in names:
            worker = self._worker(name, "http", port=port, model=model)
            self.contenders[name] = Contender(worker, servers)

    def _start_quantized(self, name):
        if kind := OUR_GGUF_KINDS.get(name):
            settings = {"model": llama_cpp.weights(self.suite.settings["model"], kind)}
        else:
            settings = {"weight_bits": WEIGHT_BITS[name]}
        server = self.enter_context(our_server(self.suite, **settings))
        self.dtypes[name] = kind or f"int{WEIGHT_BITS[name]}"
        servers = {"launcher": psutil.Process(server.process.pid)}
        self._start_gateway_clients([name], server.grpc, MODEL_NAME, servers)

    def _llama_cpp(self, name, cell):
        """It is fastest with as many slots as streams, so each number has a server of its own.

        So has the long context, which it would take a quarter of a second to put aside.
        """
        key = f"{name} with {cell.streams} slots{' and a context' * bool(cell.context_words)}"
        if key not in self.contenders:
            line = llama_cpp.command(self.suite.settings["model"], GGUF_KINDS[name], cell.streams)
            self._start_peer(HttpServer(key, line, free_port()))
            self.dtypes[key] = GGUF_KINDS[name]
        return key

    def _start_in_runtime(self, name):
        options = {"settings": self.suite.settings, "adapters": self.suite.adapters}
        env = _vllm_env(self.suite, self.device) | {"PYTHONPATH": "server:protocol"}
        worker = self._ready(Worker(name, runtime_python(), name, options, env))
        worker.pause()
        self.contenders[name] = Contender(worker, sleeper=worker)

    def _start_vllm_serve(self, name, **more):
        self._start_peer(vllm_serve(self.suite, self.device, name, **more))

    def _start_peer(self, server):
        name, began = server.name, time.perf_counter()
        self._ready(server)
        self._note_start(name, began, server.log)
        server.pause()
        worker = self._worker(name, "http", port=server.port, model=MODEL_NAME)
        self.contenders[name] = Contender(worker, {"api server": server.process}, server)

    def _note_start(self, name, began, log):
        if self.suite.tuning == "untuned":
            self.ready_seconds[name] = time.perf_counter() - began
        logged = re.search(r"\bdtype=torch\.(\w+)", log)
        self.dtypes[name] = logged[1] if logged else self.suite.settings.get("dtype")

    def _worker(self, name, client, **options):
        options |= _ONE_TOKEN_A_PIECE if name.endswith("-1") else {}
        return self._ready(Worker(f"{name}'s load generator", sys.executable, client, options))

    def _ready(self, child):
        self.enter_context(child).wait_until_ready()
        return child


def _vllm_env(suite, device):
    # Without a cache size, vLLM on a CPU wants nearly all the memory and refuses to start.
    needs_size = device == "cpu" and "kv_cache_memory_bytes" not in suite.settings
    return _PRIVATE | suite.env | ({"VLLM_CPU_KVCACHE_SPACE": "2"} if needs_size else {})


def _as_flags(settings):
    for key, value in settings.items():
        flag = key.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield f"--{flag}={value if isinstance(value, str) else json.dumps(value)}"


def _listener(port):
    """The process on this machine that listens on a port, if we may see it."""
    for socket in psutil.net_connections("tcp"):
        if socket.status == psutil.CONN_LISTEN and str(socket.laddr.port) == str(port):
            return socket.pid and psutil.Process(socket.pid)
    return None

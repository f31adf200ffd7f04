"""The server that most tests share. Never fault it: start a private `Server` for that.

`python -m tests.support.stack` keeps one running, for people who rerun tests often. It prints a
variable to export; with that set, pytest attaches, and this command comes back on the same ports.
"""

import contextlib
import os
import shutil
import signal

from tests.support import models, weights
from tests.support.endpoints import Endpoints
from tests.support.hub import go_offline
from tests.support.runtime import ROOT
from tests.support.server import Server

VARIABLE = "TRITON_VLLM_TEST_STACK"
MODEL_NAMES = ("vllm_model", "tiny", "embedder", "vision")
MODEL_NAMES += ("reranker", "classifier", "whisper", "thinker")
PIPELINES = ("retrieval", "guarded")
"""Those of `examples/`, which find the models that they call here too."""


def new_stack(ports=None):
    tools = {"enable_auto_tool_choice": True, "tool_call_parser": "hermes"}
    speech = {"max_audio_seconds": 90, "max_num_seqs": 16}
    served = (
        models.smollm(["alpha", "beta"], max_loras=2, **tools),
        models.tiny(["gamma", "delta"], max_loras=2),
        models.embedder(),
        models.vision(),
        models.Model({"model": weights.CROSS_ENCODER, **models.EXACT}),
        models.Model({"model": weights.classifier_weights()}),
        models.Model({"model": weights.WHISPER, **speech, **models.EXACT}),
        models.parrot("qwen3"),
    )
    # Beside other tests, an engine's threads would mostly wait for each other.
    alone = {"OMP_NUM_THREADS": "1"}
    stack = Server(dict(zip(MODEL_NAMES, served, strict=True)), ports=ports, env=alone)
    for folder in (ROOT / "examples").glob("*/models/*"):
        if folder.name not in MODEL_NAMES:
            shutil.copytree(folder, stack.repository / folder.name)
    return stack


def open_stack():
    """A context manager for the running stack if the environment names one, else a new one."""
    if ports := _named_ports():
        stack = Endpoints(MODEL_NAMES, ports)
        assert stack.is_serving(timeout=60), f"no stack answers: start it, or unset {VARIABLE}"
        return contextlib.nullcontext(stack)
    return new_stack()


def _named_ports():
    ports = [port for port in os.environ.get(VARIABLE, "").split(",") if port]
    if ports and (len(ports) != 3 or not all(port.isdecimal() for port in ports)):
        raise ValueError(f"{VARIABLE} must be the gRPC, HTTP and metrics ports, with commas")
    return [int(port) for port in ports]


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    go_offline()
    stack = new_stack(_named_ports())
    print(f"# Starting. The log is {stack.log_path}", flush=True)
    with contextlib.suppress(KeyboardInterrupt), stack:
        print(f"export {VARIABLE}={','.join(map(str, stack.ports))}", flush=True)
        raise RuntimeError(f"llm-server exited with status {stack.process.wait()}")


if __name__ == "__main__":
    main()

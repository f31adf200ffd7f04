"""The three images, replayed once, and what docker-compose.yml runs in them."""

import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pip
import pytest

from tests.deploy.files import compose
from tests.deploy.images import Image
from tests.support.endpoints import Endpoints, free_port
from tests.support.models import Model, tiny
from tests.support.runtime import runtime_python
from tests.support.waiting import wait_until
from tests.support.weights import tiny_weights
from triton_vllm_server.launcher.runtime.embedded import BACKENDS, WRAPPER
from triton_vllm_server.launcher.runtime.machine import cache_folder

_QUICK_PIP = {"PIP_COMPILE": "no"}


def nvidia_image(root):
    """The base is the private runtime in NVIDIA's layout: real Triton and vLLM, for a CPU."""
    runtime = Path(runtime_python()).parents[1]
    triton = root / "opt" / "tritonserver"
    for folder in (triton / "bin", triton / "backends" / "vllm", root / "pip"):
        folder.mkdir(parents=True)
    shutil.copy(runtime / WRAPPER, triton / "bin")
    (triton / "backends" / "python").symlink_to(runtime / BACKENDS / "python")
    (triton / "backends" / "vllm" / "model.py").write_text("raise ImportError('not replaced')")
    (root / "pip" / "pip").symlink_to(pip.__path__[0])
    (root / "constraints.txt").write_text("msgspec==0\n")  # no install can meet this
    base = {
        "PATH": os.pathsep.join([str(triton / "bin"), str(runtime / "bin"), os.defpath]),
        "PYTHONPATH": str(root / "pip"),
        "PIP_CONSTRAINT": str(root / "constraints.txt"),
    }
    return Image("Dockerfile", root, base | _QUICK_PIP)


def python_image(dockerfile, root):
    base = {"PATH": os.pathsep.join([str(Path(sys.base_prefix, "bin")), os.defpath])}
    # With this machine's cache, the CPU image finds its runtime built.
    return Image(dockerfile, root, base | _QUICK_PIP, {"TRITON_VLLM_CACHE": str(cache_folder())})


@pytest.fixture(scope="session")
def images():
    with tempfile.TemporaryDirectory(prefix="images-") as folder, ThreadPoolExecutor() as pool:
        planned = {
            "nvidia": nvidia_image(Path(folder, "nvidia")),
            "cpu": python_image("Dockerfile.cpu", Path(folder, "cpu")),
            "gateway": python_image("Dockerfile.gateway", Path(folder, "gateway")),
        }
        yield dict(zip(planned, pool.map(Image.build, planned.values()), strict=True))


@pytest.fixture(scope="session")
def plain_triton(images, tmp_path_factory):
    """`tritonserver` on a `backend: "vllm"` repository. Call this to wait for its HTTP URL."""
    image, repository, port = images["nvidia"], tmp_path_factory.mktemp("models"), free_port()
    config = 'backend: "vllm"\ninstance_group [{ count: 1, kind: KIND_MODEL }]\n'
    Model(tiny().settings, model_py=None, config=config).write(repository / "vllm_model")
    flags = [f"--model-repository={repository}", "--allow-grpc=false", "--allow-metrics=false"]
    flags += [f"--backend-directory={image.root}/opt/tritonserver/backends"]
    flags += ["--http-address=127.0.0.1", f"--http-port={port}"]

    def url():
        wait_until(lambda: has_written("Started HTTPService"), "tritonserver", 300)
        return f"http://127.0.0.1:{port}"

    with image.start("tritonserver", *flags) as has_written:
        yield url


@pytest.fixture(scope="session")
def server(images, plain_triton):
    """Compose's server command on loopback, once Compose's health check passes.

    It asks for `plain_triton` only so that the two engines load at the same time.
    """
    image, service = images["nvidia"], compose(MODEL=str(tiny_weights()))["server"]
    ports = Endpoints(["vllm_model"])
    here = ["--host=127.0.0.1", f"--grpc-port={ports.grpc_port}"]
    others = [f"--http-port={ports.http_port}", f"--metrics-port={ports.metrics_port}"]
    check = [*service["healthcheck"]["test"][1:], *here]
    assert image.run(*check, check=False).returncode == 1, "healthy before it has started"

    with image.start(*service["command"], *here, *others) as has_written:
        wait_until(lambda: has_written("llm-server is ready"), "the server", 300)
        image.run(*check)
        yield ports


@pytest.fixture(scope="session")
def gateway(images, server):
    """The URL of Compose's gateway command, once Compose's health check passes."""
    image, service, port = images["gateway"], compose()["gateway"], free_port()
    here = ["--host=127.0.0.1", f"--port={port}", f"--url={server.grpc}"]
    check = [word.replace(":9000/", f":{port}/") for word in service["healthcheck"]["test"][1:]]
    assert image.run(*check, check=False).returncode == 1, "healthy before it has started"

    with image.start(*service["command"], *here) as has_written:
        wait_until(lambda: has_written("listening on"), "the gateway")
        image.run(*check)
        yield f"http://127.0.0.1:{port}"

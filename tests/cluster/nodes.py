"""Serve one model from one or two nodes, and print what it answered, as JSON.

Across nodes, vLLM listens on every interface, so this runs only in a network namespace of its own:
`run_isolated` starts it there. The namespaces end with their processes, and need no root.
"""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from tests.deploy.tools import run, tool
from tests.support.processes import arguments, send_signal, tree
from tests.support.runtime import ROOT, runtime_python
from tests.support.server import Server, tiny
from triton_vllm_client import Client

HEAD, SECOND = "10.0.0.1", "10.0.0.2"
PROMPTS = ["one, two, three,", "The capital of France is", "a" * 300]
MAX_TOKENS = 48


def run_isolated(settings):
    tool("ip")  # while there is a network to fetch it from
    isolate = ["unshare", "--user", "--map-root-user", "--net", "--uts"]
    done = run(*isolate, sys.executable, "-m", __name__, json.dumps(settings), cwd=ROOT)
    return json.loads(done.stdout.splitlines()[-1])


def node_environment(address):
    return {"VLLM_HOST_IP": address, "GLOO_SOCKET_IFNAME": "link0"}


@contextlib.contextmanager
def second_machine():
    """Yields the words that run a command there. It shares neither network nor /dev/shm."""
    script = "mount -t tmpfs tmpfs /dev/shm && echo made && exec cat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--net", "--mount", "sh", "-c", script], **pipes) as holder:
        assert holder.stdout.readline() == b"made\n"
        there = ["nsenter", f"--target={holder.pid}", "--net", "--mount"]
        ip = tool("ip")
        run(*ip, "link", "add", "link0", "type", "veth", "peer", "link0", "netns", holder.pid)
        for machine, address in (([], HEAD), (there, SECOND)):
            run(*machine, *ip, "address", "add", f"{address}/24", "dev", "link0")
            run(*machine, *ip, "link", "set", "link0", "up")
            run(*machine, *ip, "link", "set", "lo", "up")
        yield there


@contextlib.contextmanager
def headless_node(there, settings):
    """The second node's command from docs/deploy.md."""
    command = [Path(runtime_python()).with_name("vllm"), "serve", settings["model"]]
    command += ["--headless", "--nnodes=2", "--node-rank=1", f"--master-addr={HEAD}"]
    command += ["--tensor-parallel-size=2", "--dtype=float32", "--enforce-eager"]
    command += [f"--kv-cache-memory-bytes={settings['kv_cache_memory_bytes']}"]
    environment = os.environ | node_environment(SECOND)
    environment |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_NO_USAGE_STATS": "1"}
    node = psutil.Popen([*there, *map(str, command)], env=environment, stdout=sys.stderr)
    try:
        yield node
    finally:
        send_signal(tree(node), signal.SIGKILL)
        node.wait()


async def answers(server):
    async with Client(server.grpc) as client:
        calls = (client.generate(each, temperature=0, max_tokens=MAX_TOKENS) for each in PROMPTS)
        return [completion.text for completion in await asyncio.gather(*calls)]


def count_workers(processes):
    return sum("".join(arguments(each)[:1]).startswith("VLLM::Worker") for each in processes)


def serve_on_one_node(model):
    # As on most real machines, the host name leads to an address that others could reach.
    run(*tool("ip"), "address", "add", f"{HEAD}/32", "dev", "lo")
    socket.sethostname(HEAD)
    with Server({"vllm_model": model}) as server:
        texts = asyncio.run(answers(server))
        workers = [count_workers(server.processes())]
        return {"texts": texts, "workers": workers, "exposed": listeners_beyond_loopback()}


def listeners_beyond_loopback():
    sockets = psutil.net_connections("tcp")
    addresses = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    return sorted(addresses - {"127.0.0.1", "::ffff:127.0.0.1", "::1"})


def serve_on_two_nodes(model):
    with (
        second_machine() as there,
        headless_node(there, model.settings) as second,
        Server({"vllm_model": model}, env=node_environment(HEAD)) as head,
    ):
        before = bytes_from_second()
        texts = asyncio.run(answers(head))
        workers = [count_workers(head.processes()), count_workers(tree(second))]
        return {"texts": texts, "workers": workers, "received": bytes_from_second() - before}


def bytes_from_second():
    return psutil.net_io_counters(pernic=True)["link0"].bytes_recv


def main():
    assert not any(link.isup for link in psutil.net_if_stats().values()), "use run_isolated"
    run(*tool("ip"), "link", "set", "lo", "up")
    model = tiny(**json.loads(sys.argv[1]))
    serve = serve_on_two_nodes if model.settings.get("nnodes") == 2 else serve_on_one_node
    print(json.dumps(serve(model)))


if __name__ == "__main__":
    main()

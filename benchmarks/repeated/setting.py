"""The texts and the servers that the parts share."""

import contextlib
import re
from pydoc_data.topics import topics

import httpx

from tests.support.endpoints import free_port
from tests.support.server import Model, Server
from tests.support.weights import SMOLLM

_ALL = dict.fromkeys(
    " ".join(each.split()) for text in topics.values() for each in text.split("\n\n")
)
PARAGRAPHS = [each for each in _ALL if re.fullmatch(r"[A-Z][^*=|>_{\[]{200,}\.", each)]
"""Those of prose."""
WORDS = " ".join(PARAGRAPHS).split()


def client(port):
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
    address = f"http://127.0.0.1:{port}"
    return httpx.Client(base_url=address, trust_env=False, timeout=600, limits=limits)


@contextlib.contextmanager
def ours(*flags, **settings):
    """The server, and a client of its gateway."""
    models, port = {"vllm_model": Model({"model": SMOLLM} | settings)}, free_port()
    with Server(models, flags=["--gateway-port", port, *flags]) as server, client(port) as http:
        yield server, http


def chat(http, prompt, **fields):
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0} | fields
    return http.post("/v1/chat/completions", json=body).raise_for_status().json()

"""A caller that leaves frees the engine: on a real one, in every dialect."""

import json
import socket

import pytest

from tests.gateway.samples import QUESTION
from tests.support.waiting import wait_until

LENGTH = 1900
ENDLESS = {"ignore_eos": True, "temperature": 0}
STORY = [{"role": "user", "content": "Write a very long story."}]
REQUESTS = {
    "/v1/completions": {"prompt": ["a", "b"], "max_tokens": LENGTH, **ENDLESS},
    "/v1/chat/completions": {"messages": QUESTION, "max_tokens": LENGTH, **ENDLESS},
    "/v1/responses": {"input": "a", "max_output_tokens": LENGTH, **ENDLESS},
    "/v1/messages": {"messages": STORY, "max_tokens": LENGTH, "temperature": 0},
    "/generate": {"prompt": "a", "max_tokens": LENGTH, **ENDLESS},
    "/worker_generate": {"prompt": "1, 2, 3, 4, 5,", "max_new_tokens": LENGTH, "temperature": 0},
}


# The server aborts relayed requests through vLLM's handlers, whole and streamed in different ways.
@pytest.mark.parametrize(
    ("path", "stream"),
    [(path, stream) for path in REQUESTS for stream in (False, True) if stream or "/v1/" in path],
)
def test_the_engine_stops_long_before_the_end(gateway, stack, path, stream):
    body = json.dumps(REQUESTS[path] | {"model": "vllm_model", "stream": stream})
    if stream and path == "/worker_generate":
        path += "_stream"
    stack.assert_idle("vllm_model")
    before = stack.status().generated_tokens
    address = gateway.http.base_url

    with socket.create_connection((address.host, address.port)) as caller:
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        caller.sendall((head + body).encode())
        wait_until(lambda: stack.status().generated_tokens > before + 2, "the first tokens")

    stack.assert_idle("vllm_model")
    assert stack.status().generated_tokens - before < 100

"""What the gateway tells the server of who is asking, and how urgently."""

import hashlib

import pytest

from tests.unit.gateway.fakes import STREAMING, InProcess

WORK = STREAMING | {
    "/v1/embeddings": {},
    "/tokenize": {},
    "/worker_generate": {"prompt": "a"},
    "/worker_get_embeddings": {"input": "a"},
    "/count_token": {"prompt": "a"},
}
TIERED = [path for path in STREAMING if "worker" not in path]


async def call_of(gateway, path, headers=None, **fields):
    reply = await gateway.post(path, json=WORK[path] | fields, headers=headers)
    assert reply.status_code == 200, reply.text
    return gateway.sdk.calls[-1]


@pytest.mark.parametrize("path", WORK)
async def test_without_keys_the_caller_is_the_connection_whatever_the_request_says(path):
    claims = {} if path == "/generate" else {"caller": "alice", "user": "alice"}
    call = await call_of(InProcess(), path, {"authorization": "Bearer alice"}, **claims)
    assert call["caller"].name == "127.0.0.1:123"  # httpx's made-up peer


async def test_with_keys_the_caller_is_a_name_that_every_gateway_gives_that_key(monkeypatch):
    monkeypatch.setenv("TRITON_VLLM_API_KEYS", "abc,other")
    one = InProcess()
    monkeypatch.setenv("TRITON_VLLM_API_KEYS", "third,abc")
    bearer = {"authorization": "Bearer abc"}
    [name] = {(await call_of(one, path, bearer))["caller"].name for path in WORK}
    assert (await call_of(InProcess(), "/tokenize", {"x-api-key": "abc"}))["caller"].name == name
    assert (await call_of(one, "/tokenize", bearer | {"x-api-key": "mine"}))["caller"].name == name
    assert (await call_of(one, "/tokenize", {"x-api-key": "other"}))["caller"].name != name
    assert "abc" not in name and name[-8:] not in hashlib.sha256(b"abc").hexdigest()


@pytest.mark.parametrize("path", TIERED)
async def test_only_the_flex_tier_is_background(path):
    gateway = InProcess()
    assert (await call_of(gateway, path, service_tier="flex"))["background"]
    assert not (await call_of(gateway, path))["background"]
    for tier in ("auto", "default", "priority", "standard_only", None):
        assert not (await call_of(gateway, path, service_tier=tier))["background"]


async def test_the_routes_that_the_gateway_reads_itself_pass_priority_on():
    gateway = InProcess()
    for path in ("/generate", "/worker_generate", "/worker_generate_stream"):
        assert (await call_of(gateway, path, priority=-2))["request"].sampling["priority"] == -2
    assert (await call_of(gateway, "/worker_get_embeddings", priority=-2))["request"].sampling[
        "priority"
    ] == -2

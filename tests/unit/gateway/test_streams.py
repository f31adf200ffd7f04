"""How a reply begins and ends in each dialect."""

import pytest

from tests.gateway.process import split_events, split_frames
from tests.unit.gateway.fakes import STREAMING, InProcess, forever, until
from triton_vllm_client import (
    InvalidArgumentError,
    Reason,
    ResourceExhaustedError,
    UnavailableError,
)

FRAMES = "/worker_generate_stream"


@pytest.fixture
def gateway():
    return InProcess()


@pytest.mark.parametrize(
    ("error", "status", "code"),
    [
        (ResourceExhaustedError("full"), 429, 42903),
        (UnavailableError("away"), 503, 50001),
        (InvalidArgumentError("top_p"), 400, 40302),
        (InvalidArgumentError("any words", Reason.CONTEXT_LENGTH), 400, 40303),
        (InvalidArgumentError("stop must not be 'context' or 'max_model_len'"), 400, 40302),
        (KeyError("a fault of ours"), 500, 50001),
    ],
)
async def test_a_quick_refusal_keeps_its_status(gateway, error, status, code):
    gateway.sdk.script = [error]
    for path in STREAMING.keys() - {FRAMES}:
        reply = await gateway.ask(path, **STREAMING[path])
        assert (reply.status_code, "retry-after" in reply.headers) == (status, status in (429, 503))
        assert "fault of ours" not in reply.text
    reply = await gateway.ask(FRAMES)
    assert (reply.status_code, split_frames(reply.content)[0]["error_code"]) == (200, code)


@pytest.mark.parametrize("stream", [False, True])
async def test_the_servers_refusal_has_the_dialects_shape(gateway, stream):
    gateway.sdk.script = [InvalidArgumentError("no", Reason.CONTEXT_LENGTH)]
    error = {"type": "invalid_request_error", "message": "no"}
    for path in ("/v1/completions", "/v1/chat/completions", "/v1/responses"):
        reply = await gateway.ask(path, stream=stream)
        expected = error | {"param": None, "code": "context_length_exceeded"}
        assert (reply.status_code, reply.json()) == (400, {"error": expected})
    reply = await gateway.ask("/v1/messages", stream=stream)
    assert (reply.status_code, reply.json()) == (400, {"type": "error", "error": error})
    assert reply.headers["request-id"] == reply.headers["x-request-id"]


async def test_a_stream_that_fails_later_ends_with_its_dialects_error(gateway):
    gateway.sdk.script = ["said", UnavailableError("away")]
    for path in (path for path in STREAMING if path.startswith("/v1/")):
        *earlier, last = split_events((await gateway.ask(path, stream=True)).content)
        assert "said" in str(earlier) and last["error"]["message"] == "away"
    _, last = split_frames((await gateway.ask(FRAMES)).content)
    assert last == {"text": "away", "error_code": 50001}
    await gateway.call("/generate", **STREAMING["/generate"])[0]
    assert gateway.sent[-1]["more_body"]  # bare text has no errors, so it stays unfinished


@pytest.mark.parametrize("script", [[forever], ["one", forever]], ids=["queued", "running"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", STREAMING)
async def test_a_hang_up_ends_the_call(gateway, path, stream, script):
    gateway.sdk.script = script
    route = path if stream else path.removesuffix("_stream")
    request, caller = gateway.call(route, **STREAMING[path] | {"stream": stream})
    await until(lambda: gateway.sdk.open_calls)
    caller.put_nowait({"type": "http.disconnect"})
    await request
    assert gateway.sdk.open_calls == 0
    assert all(message.get("more_body", True) for message in gateway.sent)

"""A stream that waits, in the queue or for another engine, is never silent for long."""

import asyncio

import anthropic
import httpx2
import openai
import pytest

from tests.gateway.process import split_frames
from tests.unit.gateway.fakes import STREAMING, InProcess, until
from triton_vllm_client import InvalidArgumentError, UnavailableError
from triton_vllm_gateway.http import responses

CHAT = {"model": "vllm_model", "messages": [], "max_tokens": 1}
CALLS = {
    "chat": lambda client, _: client.chat.completions.create(**CHAT, stream=True),
    "responses": lambda client, _: client.responses.create(input="", stream=True),
    "messages": lambda _, claude: claude.messages.create(**CHAT, stream=True),
}
EVENT = 'event: message_stop\ndata: {"type": "message_stop"}\n\n'


@pytest.fixture
def gateway(monkeypatch):
    monkeypatch.setattr(responses, "KEEP_ALIVE_SECONDS", 0.001)
    return InProcess()


def silence(gateway, messages=3):
    """A step of the script that lasts until the gateway has sent something by itself."""

    async def wait():
        enough = len(gateway.sent) + messages
        await until(lambda: len(gateway.sent) >= enough)

    return wait


async def events_by_stock_client(gateway, route):
    http = httpx2.AsyncClient(transport=httpx2.ASGITransport(gateway.app))
    options = {"api_key": "unused", "max_retries": 0, "http_client": http}
    client = openai.AsyncOpenAI(base_url="http://localhost/v1", **options)
    claude = anthropic.AsyncAnthropic(base_url="http://localhost", **options)
    return [event async for event in await CALLS[route](client, claude)]


@pytest.mark.parametrize("route", CALLS)
async def test_stock_clients_skip_the_comments(gateway, route):
    gateway.sdk.script = [silence(gateway), "one", silence(gateway), " two"]
    events = str(await events_by_stock_client(gateway, route))
    assert "'one'" in events and "' two'" in events
    assert gateway.sent[1]["body"] == b": keep-alive\n\n"


@pytest.mark.parametrize(
    "refusal",
    [[UnavailableError("too late")], [InvalidArgumentError("too late")]],
)
@pytest.mark.parametrize("route", CALLS)
async def test_stock_clients_raise_a_late_refusal(gateway, route, refusal):
    gateway.sdk.script = [silence(gateway), *refusal]
    with pytest.raises((openai.APIError, anthropic.APIError), match="too late"):
        await events_by_stock_client(gateway, route)
    assert gateway.sent[0]["status"] == 200


async def test_frames_get_blanks_that_json_skips(gateway):
    gateway.sdk.script = [silence(gateway), "one", silence(gateway), UnavailableError("too late")]
    reply = await gateway.ask("/worker_generate_stream", echo=False)
    assert reply.content.startswith(b"  ")
    assert [frame["text"] for frame in split_frames(reply.content)] == ["one", "too late"]


async def test_bare_text_gets_its_head_and_nothing_more(gateway):
    gateway.sdk.script = [silence(gateway), "one", silence(gateway), " two"]
    assert (await gateway.ask("/generate", **STREAMING["/generate"])).text == "one two"


async def test_waiting_for_a_slow_reader_is_no_silence(gateway):
    async def slowly(message):
        sent.append(body := message.get("body", b""))
        if b'"finish_reason":"stop"' in body:
            before = len(sent)
            await asyncio.sleep(0.01)
            meanwhile.append(sent[before:])

    sent, meanwhile = [], []
    await gateway.call("/worker_generate_stream", send=slowly)[0]
    assert meanwhile == [[]]


async def test_a_whole_reply_keeps_its_status_however_late(gateway):
    gateway.sdk.script = [lambda: asyncio.sleep(0.02), UnavailableError("too late")]
    assert (await gateway.ask("/v1/chat/completions", stream=False)).status_code == 503

"""The one thread that talks to Triton."""

import pytest

from tests.unit.backend.harness import Reply, until
from triton_vllm_server.backend.wire import outbox as module

TENSORS = {"text_output": [b"text"]}


@pytest.fixture
def outbox():
    outbox = module.Outbox(0)
    yield outbox
    outbox.stop()


def broken(*_, **__):
    raise RuntimeError("broken")


@pytest.mark.parametrize("part", ["send", "is_cancelled", "on_cancel", "tensors"])
async def test_no_exception_ends_the_thread(outbox, part):
    victim, met = Reply(), []

    def breaks(*_, **__):
        met.append(part)
        raise RuntimeError("broken")

    victim.cancelled = True
    if part in ("send", "is_cancelled"):
        setattr(victim, part, breaks)
    key = outbox.open(victim, counted=True)
    outbox.on_cancel(key, breaks)
    outbox.send(key, breaks if part == "tensors" else TENSORS)
    await until(lambda: met)

    outbox.send(other := outbox.open(bystander := Reply(), counted=True), TENSORS)
    outbox.close(other)
    await until(lambda: bystander.finals and not outbox.open_responses(), timeout=5)
    assert bystander.text == "text"
    assert part == "send" or victim.error.startswith("INTERNAL: ")


async def test_each_round_looks_at_every_open_request(outbox):
    looks = []

    def watched(number):
        reply = Reply()
        reply.is_cancelled = lambda: looks.append(number)
        return reply

    for number in range(1024):
        outbox.on_cancel(outbox.open(watched(number), counted=True), broken)
    await until(lambda: looks.count(0) >= 3)
    assert set(looks) == set(range(1024))

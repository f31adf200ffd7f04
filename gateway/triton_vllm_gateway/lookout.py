"""How a model is doing now, within a moment, even if it gives no answer."""

import asyncio
import time
from typing import Final, NamedTuple

from msgspec.structs import replace

from triton_vllm_client import Client
from triton_vllm_protocol.control import ModelStatus
from triton_vllm_protocol.errors import TritonVLLMError

_PATIENCE_SECONDS: Final = 3


class Sighting(NamedTuple):
    status: ModelStatus
    replicas: dict[str, str]  # each one's state, by address


class Lookout:
    """A question stays open until it ends, so a silent model costs the wait only once."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._questions: dict[str, tuple[asyncio.Task[Sighting], float]] = {}

    async def look_at(self, known: ModelStatus) -> Sighting:
        if (name := known.name) not in self._questions:
            question = asyncio.create_task(self._ask(known))
            question.add_done_callback(lambda _: self._questions.pop(name))
            self._questions[name] = (question, time.monotonic() + _PATIENCE_SECONDS)
        question, deadline = self._questions[name]
        await asyncio.wait([question], timeout=max(deadline - time.monotonic(), 0))
        if question.done():
            return question.result()
        return _unreachable(known, f"it gave no answer in {_PATIENCE_SECONDS} seconds")

    async def _ask(self, known: ModelStatus) -> Sighting:
        client, name = self._client, known.name
        try:
            total, replicas = await asyncio.gather(client.status(name), client.replicas(name))
        except TritonVLLMError as error:
            return _unreachable(known, error.message)
        states = {at: each.state if each else "unreachable" for at, each in replicas.items()}
        return Sighting(total, states)


def _unreachable(known: ModelStatus, cause: str) -> Sighting:
    """Without the figures of the moment, which would be old ones."""
    idle = dict.fromkeys(
        ("running", "waiting", "open_requests", "memory_bytes", "kv_cache_usage"), 0
    )
    return Sighting(replace(known, state="unreachable", detail=cause, **idle), {})

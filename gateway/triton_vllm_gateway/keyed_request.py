"""What admitting and counting a request needs, whether it came by HTTP, by gRPC or in a batch."""

import asyncio
from collections.abc import Mapping
from typing import Any, Final

from triton_vllm_client import Caller
from triton_vllm_gateway.keys.accounts import UsageMeter
from triton_vllm_gateway.keys.store import ANONYMOUS
from triton_vllm_protocol.budget import Budget, Claim
from triton_vllm_protocol.dialects.errors import HttpRefusal
from triton_vllm_protocol.errors import (
    DeadlineExceededError,
    InvalidArgumentError,
    RequestCancelledError,
    TritonVLLMError,
)
from triton_vllm_protocol.model_names import Target

SMALL_BYTES: Final = 64 << 10
"""A body up to this size costs little more than its connection, and never waits for room."""

_CALLERS_OWN: Final = (
    HttpRefusal,
    InvalidArgumentError,
    DeadlineExceededError,
    RequestCancelledError,
)


class KeyedRequest:
    content = b""  # the body, which is read before any handler runs
    key = ANONYMOUS
    background = False
    in_batch = False
    cache_scope = ""  # within its key's
    caller: Caller  # from `Api.start_metering`
    meter: UsageMeter | None = None  # likewise
    fingerprint: str | None = None  # as in `carrier.Submission`
    fingerprints: dict[str, str] | None = None  # as in `Caller`
    _room: Claim | None = None

    def __init__(self, buffers: Budget, id: str, peer: str, trace: Mapping[str, str]) -> None:
        self.id, self.peer = id, peer
        self.reply_headers: dict[str, str] = {}
        self.fallbacks: list[Target] = []  # from `Api.find`, which gives the next when asked again
        self._buffers, self._trace = buffers, trace

    async def make_room(self, size: int) -> None:
        """Wait until the gateway may hold this many bytes for it, in place of what it held."""
        if self._room and size <= self._room.amount:
            return self._room.shrink(size)
        if self._room:
            self._room.release()  # or two that both grow could wait for each other
        if size > SMALL_BYTES:
            self._room = self._buffers.claim(self.caller_name, size)
            await asyncio.wrap_future(self._room.granted)
        return None

    def falls_back(self, error: TritonVLLMError) -> bool:
        """Whether it is tried again, if its caller has nothing of an answer yet."""
        return bool(self.fallbacks) and not isinstance(error, _CALLERS_OWN)

    def end(self, *, failed: bool) -> None:
        if self._room:
            self._room.release()
        if self.meter:
            self.meter.close(failed=failed)

    @property
    def caller_name(self) -> str:
        """Whose turn its work takes: its API key's, or else its connection's."""
        return self.peer if self.key is ANONYMOUS else self.key.name

    @property
    def labels(self) -> dict[str, Any]:
        """The SDK arguments that tie a call to this request in queues, usage, logs and traces."""
        turn = {"caller": self.caller, "background": self.background}
        haste = {"has_fallback": True} if self.fallbacks else {}
        return {"request_id": self.id, "trace": self._trace, **turn, **haste}

    def log_line(self, what: str, status: int, seconds: float) -> str:
        words = [f"{self.peer} {what!r} {status} {seconds:.3f}s id={self.id!r}"]
        if self.key.owner:
            words.append(f"key={self.key.name}")
        if meter := self.meter:
            tokens = f"{meter.prompt_tokens}+{meter.completion_tokens}"
            words.append(f"model={meter.model!r} tokens={tokens}")
        return " ".join(words)

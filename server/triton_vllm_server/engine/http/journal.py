"""What another engine needs to go on with an HTTP stream. The client keeps it, as checkpoints.

The journal holds each output of the engine just as vLLM's handler got it. Played to a fresh
handler, they bring its tool and reasoning parsers to the same state, and make it write the same
bytes but for ids and times. Those are put back from the journal, and what was sent is dropped.
"""

import asyncio
import re
import struct
import zlib
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from typing import Annotated, Final

import msgspec

from triton_vllm_protocol.errors import FailedPreconditionError, InvalidArgumentError
from triton_vllm_protocol.events import TokenLogprobs
from triton_vllm_protocol.requests import Resume

_LONGEST_VALUE: Final = 512
# A model's own text never matches, since JSON escapes its quotes.
_VOLATILE: Final = re.compile(
    rb'"(?:(?:id|item_id|call_id|signature|system_fingerprint)":"([^"\\]{1,%d})(?=")'
    rb'|((?:created|created_at|completed_at)":\d{1,20}))' % _LONGEST_VALUE
)
_SIZE: Final = struct.Struct(">I")

_Count = Annotated[int, msgspec.Meta(ge=0)]


class ChoiceOutput(msgspec.Struct, array_like=True, gc=False):
    index: _Count
    text: str
    token_ids: list[int]
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    logprobs: list[TokenLogprobs] | None = None


class Output(msgspec.Struct, array_like=True, gc=False):
    prompt: _Count  # its place among the request's prompts
    choices: list[ChoiceOutput]
    finished: bool = False
    cached_tokens: int | None = None
    cache_creation_tokens: int | None = None
    prompt_logprobs: list[TokenLogprobs | None] | None = None


class _Checkpoint(msgspec.Struct, array_like=True, gc=False, tag=1):  # the format's version
    """What is new since the last checkpoint, and the length and CRC of all bytes sent."""

    outputs: list[Output]
    volatile: list[Annotated[bytes, msgspec.Meta(max_length=_LONGEST_VALUE)]]
    length: _Count
    crc: int


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Checkpoint).decode


def cannot_continue(cause: str) -> FailedPreconditionError:
    return FailedPreconditionError(f"the stream cannot be continued here: {cause}")


class Journal:
    """`record` is all of the stream's checkpoints so far, as the client sent them back."""

    def __init__(self, record: bytes = b"") -> None:
        self.turn = asyncio.Condition()
        """Held while the handler has an output: it would merge prompts in no fixed order."""
        self._recorded: dict[int, list[Output]] = {}
        self._unplayed: deque[Output] = deque()
        self._unclaimed: deque[bytes] = deque()  # volatile values, by first appearance
        self._sent_length = self._sent_crc = 0
        for checkpoint in _read(record):
            self._unplayed += checkpoint.outputs
            self._unclaimed += checkpoint.volatile
            self._sent_length, self._sent_crc = checkpoint.length, checkpoint.crc
        for output in self._unplayed:
            self._recorded.setdefault(output.prompt, []).append(output)
        self._stable: dict[bytes, bytes] = {}
        self._next = _Checkpoint([], [], 0, 0)

    def check_prompts(self, count: int) -> None:
        """Or the replay would wait for ever for an output's turn."""
        if self._unplayed and len(self._recorded.keys() - range(count)):
            raise InvalidArgumentError(f"resume has outputs beyond the body's {count} prompts")

    def last_output(self, prompt: int) -> Output | None:
        return self._recorded[prompt][-1] if prompt in self._recorded else None

    def delivered(self, prompt: int, n: int) -> list[Resume]:
        choices = [Resume([], 0) for _ in range(n)]
        for output in self._recorded.get(prompt, ()):
            for piece in output.choices:
                if piece.index >= n or choices[piece.index].finished:
                    raise InvalidArgumentError(f"resume has too much of choice {piece.index}")
                choice = choices[piece.index]
                choice.token_ids += piece.token_ids
                choice.text_length += len(piece.text)
                choice.finished = piece.finish_reason is not None
        return choices

    async def replay(self, prompt: int) -> AsyncGenerator[Output, None]:
        """Yield the prompt's recorded outputs, each in its turn, until no prompt has any left."""
        unplayed = self._unplayed
        while unplayed:
            async with self.turn:
                await self.turn.wait_for(lambda: not unplayed or unplayed[0].prompt == prompt)
                if unplayed:
                    yield unplayed[0]
                    unplayed.popleft()
                    self.turn.notify_all()
            await asyncio.sleep(0)  # a long replay must not hold up other requests

    def note(self, output: Output) -> None:
        self._next.outputs.append(output)

    def splice(self, data: bytes) -> tuple[bytes, bytes]:
        """Of the handler's next whole events, return what the caller lacks, and its checkpoint."""
        data = _VOLATILE.sub(self._stabilise, data)
        state = self._next
        if (repeated := self._sent_length - state.length) > 0:
            self._count(data[:repeated])
            if state.length == self._sent_length and state.crc != self._sent_crc:
                raise cannot_continue("this server words it differently")
            if not (data := data[repeated:]):
                return b"", b""
        self._count(data)
        checkpoint = _encode(state)
        state.outputs, state.volatile = [], []
        return data, _SIZE.pack(len(checkpoint)) + checkpoint

    def check_ended(self) -> None:
        if self._next.length < self._sent_length:
            raise cannot_continue("this server ends it sooner")

    def _count(self, data: bytes) -> None:
        self._next.length += len(data)
        self._next.crc = zlib.crc32(data, self._next.crc)

    def _stabilise(self, match: re.Match[bytes]) -> bytes:
        value = match[1] or match[2]
        if value not in self._stable:
            if self._unclaimed:
                self._stable[value] = self._unclaimed.popleft()
            else:
                self._stable[value] = value
                self._next.volatile.append(value)
        return match[0][: -len(value)] + self._stable[value]


def _read(record: bytes) -> Iterator[_Checkpoint]:
    rest = memoryview(record)
    try:
        while rest:
            end = _SIZE.size + _SIZE.unpack_from(rest)[0]
            yield _decode(rest[_SIZE.size : end])
            rest = rest[end:]
    except (struct.error, ValueError, RecursionError, msgspec.DecodeError):
        raise cannot_continue("resume is damaged, or comes from another release") from None

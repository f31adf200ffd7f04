"""Anthropic's messages and OpenAI's responses both give an answer as a row of blocks."""

import secrets
from abc import abstractmethod
from typing import Final

from msgspec import Struct, field

from triton_vllm_protocol.answers import Answer
from triton_vllm_protocol.dialects.codec import Codec
from triton_vllm_protocol.events import CallPiece, Delta
from triton_vllm_protocol.sampling import FIELDS

ONE_CHOICE_FIELDS: Final = FIELDS.keys() - {
    *("n", "best_of", "use_beam_search", "length_penalty", "detokenize"),
    *("logprobs", "prompt_logprobs", "logprob_token_ids"),
}


class Block(Struct):
    kind: str  # "reasoning", "text" or "call"
    index: int
    call: CallPiece  # the first piece, if it is a call
    pieces: list[str] = []
    token: str = field(default_factory=lambda: secrets.token_hex(16))  # for ids

    @property
    def text(self) -> str:
        return "".join(self.pieces)


_NO_CALL: Final = CallPiece(-1, "")


class BlockCodec(Codec):
    """A subclass writes a block's opening, growth and closing. One is open at a time."""

    _blocks: list[Block]
    _held = ""  # text that came amid a call

    @abstractmethod
    def _open(self, block: Block) -> bytes: ...

    @abstractmethod
    def _grow(self, block: Block, text: str, delta: Delta | None) -> bytes: ...

    @abstractmethod
    def _close(self, block: Block) -> bytes: ...

    def _take_whole(self, answer: Answer) -> None:
        self.answer = answer
        self._write_delta(answer.choices[0].whole())

    def _write_delta(self, delta: Delta) -> bytes:
        written = self._add("reasoning", delta.reasoning) if delta.reasoning else b""
        if delta.text and self._blocks and self._blocks[-1].kind == "call":
            self._held += delta.text
        elif delta.text:
            written += self._add("text", delta.text, delta=delta)
        for piece in delta.calls or ():
            if piece.id:
                written += self._release_text()
            written += self._add("call", piece.arguments, piece)
        if delta.finish_reason:
            written += self._release_text()
            written += self._close(self._blocks[-1]) if self._blocks else b""
        return written

    def _release_text(self) -> bytes:
        held, self._held = self._held, ""
        return self._add("text", held) if held.strip() else b""

    def _add(
        self, kind: str, text: str, call: CallPiece = _NO_CALL, delta: Delta | None = None
    ) -> bytes:
        blocks, written = self._blocks, b""
        if not blocks or blocks[-1].kind != kind or call.id:
            written = self._close(blocks[-1]) if blocks else b""
            blocks.append(Block(kind, len(blocks), call))
            written += self._open(blocks[-1])
        if text:
            blocks[-1].pieces.append(text)
            written += self._grow(blocks[-1], text, delta)
        return written

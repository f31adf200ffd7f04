"""Orders a job's rows so that the server computes nothing twice. It does no I/O.

Rows that share a beginning run together, while it is cached. Identical rows are asked once.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from os.path import commonprefix
from typing import Any, Final, Generic, NamedTuple, TypeVar

import msgspec

from triton_vllm_protocol import tasks
from triton_vllm_protocol.openai_batch import BatchRequest

_Row = TypeVar("_Row")

WINDOW_ROWS: Final = 8192
_WINDOW_BYTES: Final = 32 << 20
_SHARED_BYTES: Final = 128  # about a block of the server's cache
_LONGEST_BEGINNING: Final = 1 << 16
_IN_THE_PROMPTS_ORDER: Final = ("tools", "system", "instructions", "messages", "input", "prompt")
_POOLING_ROUTES: Final = {
    *(tasks.EMBEDDINGS, tasks.CLASSIFY, tasks.POOLING, "/embed", "/api/embed"),
    *(tasks.RERANK, tasks.JINA_RERANK, tasks.COHERE_RERANK),
}
_encode: Final = msgspec.json.Encoder(enc_hook=str).encode


class Likeness(NamedTuple):
    beginning: bytes = b""  # of what the server could take from its cache
    identity: bytes | None = None  # if its answer is fixed
    size: int = 0


def likeness(prompt: Iterable[Any], rest: Any, *, is_fixed: bool) -> Likeness:
    """`prompt` is what is read from start to end, and `rest` all else that shapes the answer."""
    beginning, others = _encode(tuple(prompt)), _encode(rest)
    identity = hashlib.blake2b(beginning + others, digest_size=16).digest() if is_fixed else None
    return Likeness(beginning[:_LONGEST_BEGINNING], identity, len(beginning) + len(others))


def is_fixed(sampling: Mapping[str, Any]) -> bool:
    """A seed of -1 asks for none."""
    return sampling.get("temperature") == 0 or sampling.get("seed") not in (None, -1)


def likeness_of_line(line: BatchRequest) -> Likeness:
    body = msgspec.json.decode(line.body)
    prompt = (line.model, *(body.pop(name, None) for name in _IN_THE_PROMPTS_ORDER))
    pools = line.url in _POOLING_ROUTES
    # A stored response is a thing of its own.
    is_stored = line.url == tasks.RESPONSES and body.get("store") is not False
    return likeness(prompt, (line.url, body), is_fixed=(pools or is_fixed(body)) and not is_stored)


class Window(Generic[_Row]):
    """Gathers rows, and gives them back as lists that each need one request."""

    def __init__(self, most_rows: int = WINDOW_ROWS) -> None:
        self._most_rows, self._rows, self._bytes = most_rows, 0, 0
        self._empty()

    def add(self, row: _Row, like: Likeness) -> list[list[_Row]]:
        """Nothing, until it is full."""
        if rows := self._identical.get(like.identity):
            rows.append(row)
        else:
            self._requests.append((like.beginning, rows := [row]))
            if like.identity:
                self._identical[like.identity] = rows
        self._rows, self._bytes = self._rows + 1, self._bytes + like.size
        return self.take() if self._rows >= self._most_rows or self._bytes > _WINDOW_BYTES else []

    def take(self) -> list[list[_Row]]:
        """Each group runs where its first row was, so unrelated rows keep their order."""
        requests, groups = self._requests, dict[object, list[tuple[bytes, list[_Row]]]]()
        self._empty()
        common = commonprefix([each for each, _ in requests if each])  # noqa: RUF071 (no paths)
        length = len(common) + _SHARED_BYTES
        for place, request in enumerate(requests):
            is_long = len(request[0]) >= length
            groups.setdefault(request[0][:length] if is_long else place, []).append(request)
        return [rows for each in groups.values() for _, rows in sorted(each, key=lambda r: r[0])]

    def _empty(self) -> None:
        self._requests: list[tuple[bytes, list[_Row]]] = []
        self._identical: dict[bytes | None, list[_Row]] = {}
        self._rows = self._bytes = 0


def in_order(
    rows: Iterable[_Row], like: Callable[[_Row], Likeness], most_rows: int
) -> Iterator[list[_Row]]:
    window = Window[_Row](most_rows)
    for row in rows:
        yield from window.add(row, like(row))
    yield from window.take()

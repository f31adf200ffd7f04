"""JSON Lines, and a JSON array of any size."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, Final

import msgspec

from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.reading.lines import split_lines
from triton_vllm_client.batch.reading.records import MAX_ROW_CHARACTERS, Record
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.values import MAX_JSON_DEPTH, brief, check_json

# Python writes NaN for a missing number, and Infinity, which JSON can hold only as text.
_DECODER = json.JSONDecoder(parse_constant=lambda word: None if word == "NaN" else word)
_OBJECTS = msgspec.json.Decoder(dict[str, Any])  # five times as fast, but only for strict JSON
_NOT_BLANK = re.compile(r"[^\s\ufeff]")
_TOO_DEEP: Final = f"the row nests deeper than {MAX_JSON_DEPTH} levels"
_TOO_LONG: Final = "a number is too long"


def read_json(blocks: Iterator[str]) -> Iterator[Record]:
    text = _Cursor(blocks)
    if text.peek() == "[":
        return _read_array(text)
    return _read_lines(split_lines(text.rest()), text.line)


def _read_lines(lines: Iterator[str], first: int) -> Iterator[Record]:
    for number, line in enumerate(lines, first):
        if not (text := line.strip()):
            continue
        if number == first and text == "{":
            raise JobError(
                f"line {number}: this is JSON, but neither an array nor one object a line; "
                "convert it with jq -c ., or pick out its rows, as in jq .data"
            )
        try:
            is_shallow = text.count("{") + text.count("[") < MAX_JSON_DEPTH
            yield Record(number, _OBJECTS.decode(text)) if is_shallow else _any_row(number, text)
        except ValueError:
            yield _any_row(number, text)


def _any_row(number: int, text: str) -> Record:
    try:
        return _record(number, _DECODER.decode(text))
    except (ValueError, RecursionError) as error:
        return Record(number, {}, _cause(error))


def _read_array(text: "_Cursor") -> Iterator[Record]:
    """Where a broken row ends would be a guess, so it stops the job."""
    text.take("[")
    while not text.take("]"):
        if not text.peek():
            raise JobError(f"line {text.line}: the file ends before the array's ]")
        yield _record(text.line, text.take_value())
        if not text.take(",") and text.peek() not in ("]", ""):
            raise JobError(f"line {text.line}: not valid JSON: a ',' or ']' must follow each row")
    if text.peek():
        raise JobError(f"line {text.line}: more follows the array; make each row an object in one")


def _record(number: int, value: Any) -> Record:
    try:
        check_json("the row", value)
    except InvalidArgumentError as error:
        return Record(number, {}, error.message)
    if isinstance(value, str):
        return Record(number, {"prompt": value})
    if isinstance(value, dict):
        return Record(number, value)
    return Record(number, {}, f"a row must be a JSON object, not {brief(value)}")


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error.msg} at column {error.colno}"
    return _TOO_DEEP if isinstance(error, RecursionError) else _TOO_LONG


class _Cursor:
    """A place in a text of which only a little is in memory."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self.line = 1
        self._blocks = blocks
        self._text = ""
        self._at = 0

    def rest(self) -> Iterator[str]:
        return chain([self._text[self._at :]], self._blocks)

    def peek(self) -> str:
        """Move to the next character that is not blank. It is "" at the end."""
        while not (found := _NOT_BLANK.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def take_value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                too_long = len(self._text) - self._at > MAX_ROW_CHARACTERS
                if not too_long and self._read_more():  # it may only be cut off
                    continue
                self._move_to(error.pos)
                cause = f", or a row of over {MAX_ROW_CHARACTERS:,} characters" * too_long
                raise JobError(f"line {self.line}: not valid JSON{cause}: {error.msg}") from error
            except (ValueError, RecursionError) as error:
                raise JobError(f"line {self.line}: {_cause(error)}") from error
            # A number may go on in the next block, as 1e+5 does after "1e+".
            if end + 2 < len(self._text) or not self._read_more():
                self._move_to(end)
                return value

    def _move_to(self, place: int) -> None:
        self.line += self._text.count("\n", self._at, place)
        self._at = place

    def _read_more(self) -> bool:
        """Double what is unread, so that a long row is decoded only a few times."""
        unread, more = self._text[self._at :], ""
        for block in self._blocks:
            if len(more := more + block) > len(unread):
                break
        if more:
            self._text, self._at = unread + more, 0
        return bool(more)

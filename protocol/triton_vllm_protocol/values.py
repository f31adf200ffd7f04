"""Strict readers for values from outside. Each returns the exact type or names the fault."""

import base64
import binascii
import difflib
import math
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final, TypeVar

import msgspec

from triton_vllm_protocol.errors import InvalidArgumentError

MAX_JSON_DEPTH: Final = 64

_T = TypeVar("_T")
Reader = Callable[[str, Any], _T]
"""Takes a field's name and its value."""

_ALWAYS_JSON = frozenset({str, int, bool, type(None)})
_INTEGER = re.compile(r"[+-]?[0-9]{1,20}")
_NUMBER = re.compile(r"[+-]?([0-9]{1,40}(\.[0-9]{0,40})?|\.[0-9]{1,40})([eE][+-]?[0-9]{1,3})?")
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 80
_BRIEF.maxlevel = 2


def brief(value: object) -> str:
    """A caller's value, short and escaped, fit for an error or a log line."""
    try:
        return _BRIEF.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return "a huge number"


def refusal(name: str, allowed: str, value: object) -> InvalidArgumentError:
    return fault_in(name, f"must be {allowed}, not {brief(value)}")


def fault_in(name: str, fault: str) -> InvalidArgumentError:
    error = InvalidArgumentError(f"{name} {fault}")
    error.field = None if " " in name else name
    return error


def suggest(name: object, known: Iterable[str]) -> str:
    """A hint at the nearest known name, to end a message with, or nothing."""
    nearest = difflib.get_close_matches(str(name)[:80].lower(), list(known), n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def integer(low: int, high: int) -> Reader[int]:
    def read(name: str, value: Any) -> int:
        parsed = int(value) if type(value) is str and _INTEGER.fullmatch(value) else value
        if type(parsed) is not int or not low <= parsed <= high:
            allowed = f"an integer from {low} to {high}" if low < high else str(low)
            raise refusal(name, allowed, value)
        return parsed

    return read


def number(low: float, high: float, *, above_low: bool = False) -> Reader[float]:
    allowed = f"above {low:g} and at most {high:g}" if above_low else f"from {low:g} to {high:g}"

    def read(name: str, value: Any) -> float:
        parsed = float(value) if type(value) is str and _NUMBER.fullmatch(value) else value
        in_range = type(parsed) in (int, float) and low <= parsed <= high
        if not in_range or (above_low and parsed == low):
            raise refusal(name, f"a number {allowed}", value)
        return float(parsed)

    return read


def boolean(name: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    if type(value) is str and value.lower() in ("true", "false"):
        return value.lower() == "true"
    raise refusal(name, "true or false", value)


def string(shortest: int, longest: int) -> Reader[str]:
    def read(name: str, value: Any) -> str:
        if type(value) is not str or not shortest <= len(value) <= longest:
            raise refusal(name, f"a string of {shortest} to {longest} characters", value)
        return value

    return read


def text(name: str, value: Any) -> str:
    if type(value) is not str:
        raise refusal(name, "a string", value)
    return value


def one_of(*words: str) -> Reader[str]:
    def read(name: str, value: Any) -> str:
        if type(value) is not str or value not in words:
            raise refusal(name, " or ".join(map(repr, words)), value)
        return value

    return read


def list_of(item: Reader[_T], longest: int, *, shortest: int = 0) -> Reader[list[_T]]:
    def read(name: str, value: Any) -> list[_T]:
        items = _unwrap(name, value, "[")
        if type(items) not in (list, tuple) or not shortest <= len(items) <= longest:
            raise refusal(name, f"a list of {shortest} to {longest} items", value)
        return [item(f"{name}[{index}]", each) for index, each in enumerate(items)]

    return read


def json_object(name: str, value: Any) -> dict[Any, Any]:
    """An object, or the JSON text of one, since Triton's request parameters are scalars."""
    parsed = _unwrap(name, value, "{")
    if type(parsed) is not dict:
        raise refusal(name, "a JSON object", value)
    return parsed


class Fields:
    """A JSON object whose fields are read as they are needed. A null field counts as absent."""

    __slots__ = ("given", "name")

    def __init__(self, name: str, value: Any) -> None:
        """A whole body has the name ""."""
        self.name, self.given = name, json_object(name or "the body", value)

    def read(self, key: str, reader: Reader[_T]) -> _T | None:
        value = self.given.get(key)
        return None if value is None else reader(self.path(key), value)

    def require(self, key: str, reader: Reader[_T]) -> _T:
        if (value := self.read(key, reader)) is None:
            raise fault_in(self.path(key), "is missing")
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        return default if (value := self.read(key, boolean)) is None else value

    def inner(self, key: str) -> "Fields":
        return self.read(key, Fields) or Fields(self.path(key), {})

    def path(self, key: str) -> str:
        return f"{self.name}.{key}" if self.name else key


def objects(name: str, value: Any) -> list[Fields]:
    if type(value) not in (list, tuple):
        raise refusal(name, "a list of objects", value)
    return [Fields(f"{name}[{index}]", item) for index, item in enumerate(value)]


def read_fields(
    name: str, value: Any, readers: Mapping[str, Reader[Any]], *, prefix: str = ""
) -> dict[str, Any]:
    """Read an object's fields by an allow-list. A null field counts as absent."""
    fields = {}
    for key, item in json_object(name, value).items():
        if key not in readers:
            hint = suggest(key, readers) or f"; the fields are {', '.join(sorted(readers))}"
            raise InvalidArgumentError(f"{name} has no field {brief(key)}{hint}")
        if item is not None:
            fields[key] = readers[key](prefix + key, item)
    return fields


def decode_base64(name: str, encoded: bytes | str) -> bytes:
    """Takes bare base64, wrapped or not, or a `data:` URL."""
    data = encoded.encode() if isinstance(encoded, str) else encoded
    if data.startswith(b"data:"):
        data = data.partition(b",")[2]
    try:
        return base64.b64decode(b"".join(data.split()), validate=True)
    except binascii.Error as error:
        raise InvalidArgumentError(f"{name} is not valid base64: {error}") from None


def parse_json(name: str, source: str | bytes) -> Any:
    try:
        value = msgspec.json.decode(source)
    except RecursionError:
        raise _too_deep(name) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidArgumentError(f"{name} is not valid JSON: {error}") from None
    check_json(name, value)
    return value


def check_json(name: str, value: Any) -> None:
    """Refuse what JSON cannot hold, and nesting beyond the limit."""
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        deeper: list[Any] = []
        if _ALWAYS_JSON.issuperset(map(type, level)):  # such as a million token ids
            return
        for node in level:
            if type(node) is dict and all(type(key) is str for key in node):
                deeper += node.values()
            elif type(node) in (list, tuple):
                deeper += node
            elif not _is_json_scalar(node):
                raise InvalidArgumentError(f"{name} holds {brief(node)}, which is not JSON")
        if not deeper:
            return
        level = deeper
    raise _too_deep(name)


def _is_json_scalar(value: Any) -> bool:
    if type(value) is float:
        return math.isfinite(value)
    return type(value) in _ALWAYS_JSON


def _too_deep(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} nests deeper than {MAX_JSON_DEPTH} levels")


def _unwrap(name: str, value: Any, opening: str) -> Any:
    if type(value) is str and value.lstrip().startswith(opening):
        return parse_json(name, value)
    return value

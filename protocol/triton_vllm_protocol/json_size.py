"""Bounds a JSON text before it is parsed, which takes time by its items and stops every thread."""

from typing import Final

from triton_vllm_protocol.errors import InvalidArgumentError

MAX_JSON_ITEMS: Final = 1 << 20  # unless a model sets another
_ALL_BUT_MARKS: Final = bytes(set(range(256)) - set(b',[{"'))
_ITEMS_A_CONTAINER: Final = 32  # a message takes about as long to check as so many token ids


def check_json_items(name: str, text: bytes, most: int) -> None:
    if len(text) * _ITEMS_A_CONTAINER > most and (items := _items(text, most)) > most:
        raise InvalidArgumentError(
            f"the number of items in {name} is too large: {items}, where max_json_items is {most}"
        )


def _items(text: bytes, most: int) -> int:
    """Each comma outside a string counts as one, and each array or object as several."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = text.translate(None, _ALL_BUT_MARKS).replace(b'""', b"")
    # Each string that is left has an item to itself, or shares it with its key.
    marks = b"".join(marks.split(b'"', 4 * most)[::2])
    commas = marks.count(b",")
    return commas + (len(marks) - commas) * _ITEMS_A_CONTAINER

"""Bounds on a request's size. Parsing JSON takes time by its items, and stops every thread."""

from typing import Final

from triton_vllm_protocol.errors import InvalidArgumentError, Reason

MAX_JSON_ITEMS: Final = 1 << 20  # unless a model sets another
MAX_PROMPT_BYTES: Final = 16 << 20  # likewise
_ALL_BUT_MARKS: Final = bytes(set(range(256)) - set(b',[{"'))
_ITEMS_A_CONTAINER: Final = 32  # a message takes about as long to check as so many token ids


def check_size(name: str, size: int, setting: str, limit: int) -> None:
    if size > limit:
        reason = Reason.CONTEXT_LENGTH if setting == "max_prompt_bytes" else ""
        raise InvalidArgumentError(
            f"{name} is too large: {size}, where {setting} is {limit}", reason
        )


def check_json_items(name: str, text: bytes, most: int) -> None:
    if len(text) * _ITEMS_A_CONTAINER > most:
        check_size(f"the number of items in {name}", _items(text, most), "max_json_items", most)


def _items(text: bytes, most: int) -> int:
    """Each comma outside a string counts as one, and each array or object as several."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = text.translate(None, _ALL_BUT_MARKS).replace(b'""', b"")
    # Each string that is left has an item to itself, or shares it with its key.
    marks = b"".join(marks.split(b'"', 4 * most)[::2])
    commas = marks.count(b",")
    return commas + (len(marks) - commas) * _ITEMS_A_CONTAINER

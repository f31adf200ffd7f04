"""Bounds a JSON text before it is parsed, which takes time by its items and stops every thread."""

from typing import Final

from triton_vllm_server.config.settings import Settings

_ALL_BUT_MARKS: Final = bytes(set(range(256)) - set(b',[{"'))
_ITEMS_A_CONTAINER: Final = 32  # a message takes about as long to check as so many token ids


def check_json_size(name: str, text: bytes, settings: Settings) -> None:
    settings.check_size(name, len(text), "max_json_bytes")
    if len(text) * _ITEMS_A_CONTAINER > (most := settings.max_json_items):
        settings.check_size(f"the number of items in {name}", _items(text, most), "max_json_items")


def _items(text: bytes, most: int) -> int:
    """Each comma outside a string counts as one, and each array or object as several."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = text.translate(None, _ALL_BUT_MARKS).replace(b'""', b"")
    # Each string that is left has an item to itself, or shares it with its key.
    marks = b"".join(marks.split(b'"', 4 * most)[::2])
    commas = marks.count(b",")
    return commas + (len(marks) - commas) * _ITEMS_A_CONTAINER

"""`--template`: a prompt built from a row's columns."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, Final

from triton_vllm_client.batch.errors import JobError, RowError
from triton_vllm_client.batch.reading.records import as_text, find_column
from triton_vllm_protocol.values import parse_json

_FIELD: Final = r"\{(\w[^{}\"':,\n]*)\}"
_STEP = re.compile(r"\.([^.\[]+)|\[([^\]]+)\]")
_INDEX = re.compile(r"-?[0-9]{1,9}")


class PromptTemplate:
    """`{name}` is a column. Other braces, such as those of a JSON example, are plain text."""

    def __init__(self, text: str) -> None:
        # JSON never holds `{{`, so it marks a template written with doubled braces throughout.
        pattern = re.compile(r"\{\{|\}\}|" + _FIELD if "{{" in text else _FIELD)
        self.pieces, end = [""], 0
        """Plain text and columns in their braces, by turns."""
        for found in pattern.finditer(text):
            self.pieces[-1] += text[end : found.start()] + ("" if found[1] else found[0][0])
            self.pieces += [found[0], ""] if found[1] else []
            end = found.end()
        self.pieces[-1] += text[end:]
        self.names = list(dict.fromkeys(each[1:-1] for each in self.pieces[1::2]))
        if not self.names:
            raise JobError("--template names no column; write one in braces, as in {prompt}")

    def render(self, fields: Mapping[str, Any]) -> str:
        return "".join(self.parts(fields))

    def parts(self, fields: Mapping[str, Any]) -> list[str]:
        """The text of each of its `pieces`."""
        values = {name: as_text(_look_up(fields, name)) for name in self.names}
        if not any(map(str.strip, values.values())):
            raise RowError(f"nothing in {', '.join(map(repr, values))}")
        return [values[each[1:-1]] if at % 2 else each for at, each in enumerate(self.pieces)]


def split_name(columns: Iterable[str], name: str) -> tuple[str | None, list[str]]:
    """A name's column, and the keys within it. A column that is called `meta.title` wins."""
    head, steps = name, list[str]()
    while (column := find_column(columns, head)) is None:
        last = next((step for step in _STEP.finditer(head) if step.end() == len(head)), None)
        if last is None:
            break
        head, steps = head[: last.start()], [last[1] or last[2], *steps]
    return column, steps


def _look_up(fields: Mapping[str, Any], name: str) -> Any:
    column, steps = split_name(fields, name)
    missing = RowError(f"no {name!r}, which --template uses")
    if column is None:
        raise missing
    value = fields[column]
    for step in steps:
        if isinstance(value, str) and value.lstrip().startswith(("[", "{")):  # as CSV holds it
            value = parse_json(column, value)
        if value is None or value == "":
            return None
        if isinstance(value, dict) and (key := find_column(value, step)) is not None:
            value = value[key]
        elif isinstance(value, list) and _INDEX.fullmatch(step):
            if not -len(value) <= int(step) < len(value):
                raise missing
            value = value[int(step)]
        else:
            raise missing
    return value

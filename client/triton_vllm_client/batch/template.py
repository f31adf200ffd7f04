"""`--template`: a prompt built from a row's columns."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from triton_vllm_client.batch.errors import JobError, RowError
from triton_vllm_client.batch.reading.records import find_column

_FIELD = r"\{(\w[^{}\"':,\n]*)\}"


class Template:
    """`{name}` is a column. Other braces, such as those of a JSON example, are plain text."""

    def __init__(self, text: str) -> None:
        self._text = text
        # JSON never holds `{{`, so it marks a template written with doubled braces throughout.
        self._pattern = re.compile(r"\{\{|\}\}|" + _FIELD if "{{" in text else _FIELD)
        self.columns = list(dict.fromkeys(filter(None, self._pattern.findall(text))))
        if not self.columns:
            raise JobError("--template names no column; write one in braces, as in {prompt}")

    def render(self, fields: Mapping[str, Any]) -> str:
        values = {name: _text_of(fields, name) for name in self.columns}
        if not any(map(str.strip, values.values())):
            raise RowError(f"nothing in {', '.join(map(repr, values))}")
        return self._pattern.sub(lambda m: values[m[1]] if m[1] else m[0][0], self._text)


def _text_of(fields: Mapping[str, Any], name: str) -> str:
    column = find_column(fields, name)
    if column is None:
        raise RowError(f"no {name!r}, which --template uses")
    value = fields[column]
    if value is None:
        return ""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()

"""From a row to what it asks of the model."""

import re
from base64 import b64decode
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final

import msgspec

from triton_vllm_client.batch.errors import JobError, RowError
from triton_vllm_client.batch.reading.records import Record, find_column
from triton_vllm_client.batch.rows import Row
from triton_vllm_client.batch.settings import EMBEDDING_FIELDS, JobSettings, check_parameters
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.requests import Message
from triton_vllm_protocol.values import brief, json_object, parse_json, suggest

ROW_PARAMETERS: Final = "sampling_parameters"
MAX_PICTURE_BYTES: Final = 32 << 20
_FIELD: Final = r"\{(\w[^{}\"':,\n]*)\}"


@dataclass(slots=True)
class RowRequest:
    text: str  # the prompt as the results show it
    prompt: str | list[Message]
    adapter: str | None
    parameters: dict[str, Any]  # for sampling, or for embedding
    images: list[bytes] = field(default_factory=list)


class RequestBuilder:
    """Builds a row's request, or raises `RowError`."""

    def __init__(self, settings: JobSettings, picture_folder: Path) -> None:
        self.settings = settings
        self._template = PromptTemplate(settings.template) if settings.template else None
        self._picture_folder = picture_folder
        self._sampling = dict(settings.sampling_parameters)
        if settings.embed:  # the record holds the defaults for text too
            self._sampling = {k: v for k, v in self._sampling.items() if k in EMBEDDING_FIELDS}
        if settings.json_schema:
            self._sampling["structured_outputs"] = {"json": settings.json_schema}

    def check_columns(self, columns: Sequence[str]) -> str | None:
        """What an input with these columns lacks, or None."""
        present = ", ".join(map(brief, columns[:20])) or "none"
        if self._template:
            for name in self._template.columns:
                if find_column(columns, name) is None:
                    hint = suggest(name, columns)
                    return f"no column {name!r} for --template (the columns are {present}){hint}"
        elif not (find_column(columns, "prompt") or find_column(columns, "messages")):
            return (
                f"no 'prompt' or 'messages' column (the columns are {present}); "
                "say how to build the prompt, as in --template 'Summarise: {COLUMN}'"
            )
        return None

    def omissions(self, columns: Sequence[str]) -> Iterator[str]:
        """What a user might expect to be sent, and is not."""
        settings = self.settings
        pictures = settings.image_column and find_column(columns, settings.image_column)
        if not pictures and settings.image_column not in ("", "image"):
            yield f"no column {settings.image_column!r} for --image-column, so no pictures are sent"
        if settings.embed and pictures:
            yield f"--embed sends no pictures, so {pictures!r} is only data"
        if settings.embed and not self._template and find_column(columns, "messages"):
            yield "--embed takes only the last user message of 'messages'"

    def text_of(self, record: Record) -> str:
        """The prompt to show for a row that may be too broken to ask."""
        try:
            return self._prompt(record)[0]
        except (RowError, InvalidArgumentError):
            return ""

    def build(self, row: Row) -> RowRequest:
        if row.record.fault:
            raise RowError(row.record.fault)
        try:
            text, prompt = self._prompt(row.record)
            request = RowRequest(text, prompt, row.adapter, self._sampling)
            if (own := row.record.cell(ROW_PARAMETERS)) is not None:
                self._apply_row_parameters(request, own)
        except InvalidArgumentError as error:
            raise RowError(error.message) from error
        if self.settings.image_column and not self.settings.embed:
            pictures = row.record.cell(self.settings.image_column) or []
            for picture in pictures if isinstance(pictures, list) else [pictures]:
                request.images.append(self._picture(picture))
        return request

    def _prompt(self, record: Record) -> tuple[str, str | list[Message]]:
        if self._template:
            text = self._template.render(record.fields)
        else:
            text, messages = record.cell("prompt"), record.cell("messages")
            if isinstance(messages, str) and messages.lstrip().startswith("["):
                messages = parse_json("messages", messages)
            if text is None and messages is not None:
                return _last_user_text(messages), self._with_system(messages)
            if isinstance(messages, list) and messages:
                raise RowError("both 'prompt' and 'messages' are given; keep one")
            if text is None:
                raise RowError("no prompt")
            if not isinstance(text, str):
                raise RowError(f"the prompt must be text, not {brief(text)}")
        if self.settings.chat:
            return text, self._with_system([{"role": "user", "content": text}])
        return text, text

    def _with_system(self, messages: list[Message]) -> list[Message]:
        if self.settings.system and messages[0].get("role") != "system":
            return [{"role": "system", "content": self.settings.system}, *messages]
        return messages

    def _apply_row_parameters(self, request: RowRequest, own: Any) -> None:
        # In a column with gaps, pandas writes 50 as 50.0.
        raw = {
            name: int(value) if type(value) is float and value.is_integer() else value
            for name, value in json_object(ROW_PARAMETERS, own).items()
        }
        sampling = check_parameters(ROW_PARAMETERS, raw, self.settings.embed)
        adapter = sampling.pop("lora_name", request.adapter)
        if not self.settings.compares:
            request.adapter = adapter
        request.parameters = request.parameters | sampling

    def _picture(self, value: Any) -> bytes:
        try:
            if not isinstance(value, str) or value.startswith(("http://", "https://")):
                cause = "must be a file's path or a data: URL"
            elif value.startswith("data:"):
                return b64decode(value.partition(";base64,")[2] or "?", validate=True)
            elif not (path := self._picture_folder / value.strip()).is_file():
                cause = "is not a file"
            elif path.stat().st_size > MAX_PICTURE_BYTES:
                cause = f"is larger than {MAX_PICTURE_BYTES >> 20} MiB"
            else:
                return path.read_bytes()
        except ValueError:
            cause = "is not valid base64"
        except OSError as error:
            cause = f"cannot be read: {error.strerror}"
        raise RowError(
            f"the picture {brief(value)} {cause} "
            "(if this column is not for the model, pass --image-column '')"
        )


class PromptTemplate:
    """`{name}` is a column. Other braces, such as those of a JSON example, are plain text."""

    def __init__(self, text: str) -> None:
        self._text = text
        # JSON never holds `{{`, so it marks a template written with doubled braces throughout.
        self._pattern = re.compile(r"\{\{|\}\}|" + _FIELD if "{{" in text else _FIELD)
        self.columns = list(dict.fromkeys(filter(None, self._pattern.findall(text))))
        if not self.columns:
            raise JobError("--template names no column; write one in braces, as in {prompt}")

    def render(self, fields: Mapping[str, Any]) -> str:
        values = {name: _cell_text(fields, name) for name in self.columns}
        if not any(map(str.strip, values.values())):
            raise RowError(f"nothing in {', '.join(map(repr, values))}")
        return self._pattern.sub(lambda m: values[m[1]] if m[1] else m[0][0], self._text)


def _cell_text(fields: Mapping[str, Any], name: str) -> str:
    column = find_column(fields, name)
    if column is None:
        raise RowError(f"no {name!r}, which --template uses")
    value = fields[column]
    if value is None:
        return ""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _last_user_text(messages: Any) -> str:
    if not (isinstance(messages, list) and messages and all(type(m) is dict for m in messages)):
        raise RowError(f"messages must be a list of objects, not {brief(messages)}")
    content = next((m.get("content") for m in reversed(messages) if m.get("role") == "user"), "")
    if isinstance(content, list):
        texts = (part.get("text") for part in content if isinstance(part, dict))
        return "\n".join(text for text in texts if isinstance(text, str))
    return content if isinstance(content, str) else ""

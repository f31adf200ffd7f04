"""From records to the rows of the results: what each one asks of the model."""

import binascii
import zlib
from base64 import b64decode
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final

from triton_vllm_client.batch.errors import RowError
from triton_vllm_client.batch.reading.records import Record, find_column
from triton_vllm_client.batch.reading.spool import Spool, fingerprint
from triton_vllm_client.batch.settings import EMBEDDING_FIELDS, Settings, check_parameters
from triton_vllm_client.batch.template import Template
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.requests import Message
from triton_vllm_protocol.values import brief, json_object, parse_json, suggest

OWN_SETTINGS: Final = "sampling_parameters"
MAX_PICTURE_BYTES: Final = 32 << 20


@dataclass(slots=True)
class Row:
    """One record in one iteration on one adapter."""

    position: int  # in the results
    record: Record
    number: int  # the id, unless the record has its own
    iteration: int
    adapter: str | None

    @property
    def id(self) -> Any:
        own = _cell(self.record, "id")
        return self.number if own is None else own

    @property
    def source_checksum(self) -> int:
        return zlib.crc32(fingerprint(self.record))


@dataclass(slots=True)
class Question:
    text: str  # the prompt as the results show it
    prompt: str | list[Message]
    adapter: str | None
    sampling: dict[str, Any]
    images: list[bytes] = field(default_factory=list)


def count_rows(spool: Spool, settings: Settings) -> int:
    return spool.rows * settings.iterations * len(settings.adapters)


def expand(spool: Spool, settings: Settings) -> Iterator[Row]:
    adapters, position = settings.adapters, 0
    for iteration in range(settings.iterations):
        for number, record in enumerate(spool, settings.offset + iteration * spool.rows):
            for adapter in adapters:
                yield Row(position, record, number, iteration, adapter)
                position += 1


class Questions:
    """Builds a row's question, or raises `RowError`."""

    def __init__(self, settings: Settings, picture_folder: Path) -> None:
        self._settings = settings
        self._template = Template(settings.template) if settings.template else None
        self._picture_folder = picture_folder
        self._sampling = dict(settings.sampling_parameters)
        if settings.embed:  # the record holds the defaults for text too
            self._sampling = {k: v for k, v in self._sampling.items() if k in EMBEDDING_FIELDS}
        if settings.json_schema:
            self._sampling["structured_outputs"] = {"json": settings.json_schema}

    def why_unfit(self, columns: Sequence[str]) -> str | None:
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
        settings = self._settings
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

    def build(self, row: Row) -> Question:
        if row.record.fault:
            raise RowError(row.record.fault)
        try:
            text, prompt = self._prompt(row.record)
            question = Question(text, prompt, row.adapter, self._sampling)
            if (own := _cell(row.record, OWN_SETTINGS)) is not None:
                self._apply_own_settings(question, own)
        except InvalidArgumentError as error:
            raise RowError(error.message) from error
        if self._settings.image_column and not self._settings.embed:
            pictures = _cell(row.record, self._settings.image_column) or []
            for picture in pictures if isinstance(pictures, list) else [pictures]:
                question.images.append(self._picture(picture))
        return question

    def _prompt(self, record: Record) -> tuple[str, str | list[Message]]:
        if self._template:
            text = self._template.render(record.fields)
        else:
            text, messages = _cell(record, "prompt"), _cell(record, "messages")
            if isinstance(messages, str) and messages.lstrip().startswith("["):
                messages = parse_json("messages", messages)
            if text is None and messages is not None:
                return _last_words(messages), self._with_system(messages)
            if isinstance(messages, list) and messages:
                raise RowError("both 'prompt' and 'messages' are given; keep one")
            if text is None:
                raise RowError("no prompt")
            if not isinstance(text, str):
                raise RowError(f"the prompt must be text, not {brief(text)}")
        if self._settings.chat:
            return text, self._with_system([{"role": "user", "content": text}])
        return text, text

    def _with_system(self, messages: list[Message]) -> list[Message]:
        if self._settings.system and messages[0].get("role") != "system":
            return [{"role": "system", "content": self._settings.system}, *messages]
        return messages

    def _apply_own_settings(self, question: Question, own: Any) -> None:
        # In a column with gaps, pandas writes 50 as 50.0.
        raw = {
            name: int(value) if type(value) is float and value.is_integer() else value
            for name, value in json_object(OWN_SETTINGS, own).items()
        }
        sampling = check_parameters(OWN_SETTINGS, raw, self._settings.embed)
        adapter = sampling.pop("lora_name", question.adapter)
        if not self._settings.compares:
            question.adapter = adapter
        question.sampling = question.sampling | sampling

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
        except (binascii.Error, ValueError):
            cause = "is not valid base64"
        except OSError as error:
            cause = f"cannot be read: {error.strerror}"
        raise RowError(
            f"the picture {brief(value)} {cause} "
            "(if this column is not for the model, pass --image-column '')"
        )


def _cell(record: Record, name: str) -> Any:
    """A column's value, or None where it is absent or blank."""
    column = find_column(record.fields, name)
    value = None if column is None else record.fields[column]
    return None if isinstance(value, str) and (not value or value.isspace()) else value


def _last_words(messages: Any) -> str:
    if not (isinstance(messages, list) and messages and all(type(m) is dict for m in messages)):
        raise RowError(f"messages must be a list of objects, not {brief(messages)}")
    content = next((m.get("content") for m in reversed(messages) if m.get("role") == "user"), "")
    if isinstance(content, list):
        texts = (part.get("text") for part in content if isinstance(part, dict))
        return "\n".join(text for text in texts if isinstance(text, str))
    return content if isinstance(content, str) else ""

"""From a row to what it asks of the model."""

from base64 import b64decode
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Final

from triton_vllm_client import Client, ModelStatus
from triton_vllm_client.batch.errors import RowError
from triton_vllm_client.batch.reading.chats import (
    CHAT_COLUMNS,
    chat_of,
    first_with_answer,
    last_user_text,
    tools_of,
    without_answer,
)
from triton_vllm_client.batch.reading.records import Record, find_column
from triton_vllm_client.batch.reading.template import PromptTemplate, split_name
from triton_vllm_client.batch.reading.template_advice import advice
from triton_vllm_client.batch.rows import Row
from triton_vllm_client.batch.running.ordering import Likeness, is_fixed, likeness
from triton_vllm_client.batch.running.server import check_model
from triton_vllm_client.batch.settings import JobSettings
from triton_vllm_client.batch.tasks import RowRequest
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.requests import Message
from triton_vllm_protocol.values import brief, json_object, suggest

ROW_PARAMETERS: Final = "sampling_parameters"
MAX_PICTURE_BYTES: Final = 32 << 20
MAX_AUDIO_BYTES: Final = 128 << 20


class RequestBuilder:
    """Builds a row's request, or raises `RowError`."""

    def __init__(self, settings: JobSettings, folder: Path) -> None:
        """`folder` is where the paths of pictures and sounds begin."""
        self.settings = settings
        self.task = task = settings.task
        self._template = PromptTemplate(settings.template) if settings.template else None
        self._folder = folder
        given = settings.sampling_parameters
        self._parameters = {name: given[name] for name in given if name in task.parameters}
        if settings.labels:
            self._parameters["labels"] = settings.labels
        if settings.json_schema:
            self._parameters["structured_outputs"] = {"json": settings.json_schema}

    def check_columns(self, columns: Sequence[str]) -> str | None:
        """What an input with these columns lacks, or None."""
        task = self.task
        present = f"(the columns are {', '.join(map(brief, columns[:20])) or 'none'})"
        for name in task.more_columns:
            if not find_column(columns, name):
                return f"no {name!r} column {present}"
        if self._template:
            for name in self._template.names:
                if split_name(columns, name)[0] is None:
                    return f"no column {name!r} for --template {present}{suggest(name, columns)}"
        elif task.column != "prompt":
            if not find_column(columns, task.column):
                return (
                    f"no {task.column!r} column {present}; name it, as in --template '{{COLUMN}}'"
                )
        elif not any(find_column(columns, name) for name in ("prompt", *CHAT_COLUMNS)):
            return (
                f"no 'prompt' or 'messages' column {present}; "
                "say how to build the prompt, as in --template 'Summarise: {COLUMN}'"
            )
        return None

    def remarks(self, columns: Sequence[str], records: Iterable[Record]) -> Iterator[str]:
        """What a user might expect to be sent and is not, and what would make the job faster."""
        settings, flag = self.settings, f"--{self.settings.task_name}"
        pictures = settings.image_column and find_column(columns, settings.image_column)
        if not pictures and settings.image_column not in ("", "image"):
            yield f"no column {settings.image_column!r} for --image-column, so no pictures are sent"
        if self.task.call and pictures:
            yield f"{flag} sends no pictures, so {pictures!r} is only data"
        if self._template and self.task.needs == "generate":
            yield from advice(self._template, records)
        if self._template or self.task.column != "prompt":
            return
        chats = [column for name in CHAT_COLUMNS if (column := find_column(columns, name))]
        if self.task.needs != "generate":
            yield from (
                f"{flag} takes only the last user message of {chat!r}" for chat in chats[:1]
            )
        elif chats and (answered := first_with_answer(records)):
            yield f"a last assistant turn is left out for the model to give ({answered.place})"

    def names_files(self, columns: Sequence[str]) -> bool:
        pictures = self.settings.image_column and find_column(columns, self.settings.image_column)
        return self.task.takes_a_file or bool(pictures and not self.task.call)

    async def check_server(self, client: Client, records: Iterable[Record]) -> ModelStatus | None:
        """Stop the job if the server cannot do it. Return the job's model, where it is known."""
        return await check_model(client, self.settings)

    def text_of(self, record: Record) -> str:
        """The prompt to show for a row that may be too broken to ask."""
        try:
            return self._shown(self._prompt(record)[0])
        except (RowError, InvalidArgumentError):
            return ""

    def likeness(self, row: Row) -> Likeness:
        """Files count by their names. People repeat a job's rows so that they are sent again."""
        try:
            request = self._without_files(row)
        except RowError:
            return Likeness(size=len(row.record.fingerprint))
        task, record = self.task, row.record
        shows = self.settings.image_column and not task.call
        pictures = record.cell(self.settings.image_column) if shows else None
        prompt = (request.adapter, request.tools, pictures, request.prompt)
        folder = record.file if pictures or task.takes_a_file else ""
        rest = (request.parameters, folder, row.iteration)
        is_sampled = not task.call or request.parameters.get("temperature")
        like = likeness(prompt, rest, is_fixed=not is_sampled or is_fixed(request.parameters))
        size = like.size + len(record.fingerprint)
        return Likeness(b"" if task.takes_a_file else like.beginning, like.identity, size)

    def build(self, row: Row) -> RowRequest:
        request, task = self._without_files(row), self.task
        if task.takes_a_file:
            request.files = [self._file(task.column, row.record, request.prompt, MAX_AUDIO_BYTES)]
        elif self.settings.image_column and not task.call:
            request.files = self._pictures(row.record)
        return request

    def _without_files(self, row: Row) -> RowRequest:
        record, task = row.record, self.task
        if record.fault:
            raise RowError(record.fault)
        try:
            text, prompt = self._prompt(record)
            request = RowRequest(self._shown(text), prompt, row.adapter, self._parameters)
            if (own := record.cell(ROW_PARAMETERS)) is not None:
                self._apply_row_parameters(request, own)
            if record.cell("tools") and not self._template and chat_of(record):
                request.tools = tools_of(record)
        except InvalidArgumentError as error:
            raise RowError(error.message) from error
        for name in task.more_columns:
            request.parameters = request.parameters | {name: _text(name, record.cell(name))}
        return request

    def _shown(self, text: str) -> str:
        return "" if self.task.takes_a_file and text.startswith("data:") else text

    def _prompt(self, record: Record) -> tuple[str, str | list[Message]]:
        column = self.task.column
        if self._template:
            text = self._template.render(record.fields)
        else:
            if column == "prompt" and (chat := chat_of(record)):
                return last_user_text(chat), self._with_system(without_answer(chat))
            text = _text(column, record.cell(column))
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
        parameters = self.task.check_parameters(ROW_PARAMETERS, raw)
        adapter = parameters.pop("lora_name", request.adapter)
        if not self.settings.compares:
            request.adapter = adapter
        request.parameters = request.parameters | parameters

    def _pictures(self, record: Record) -> list[bytes]:
        cell = record.cell(self.settings.image_column) or []
        pictures = cell if isinstance(cell, list) else [cell]
        try:
            return [self._file("picture", record, each, MAX_PICTURE_BYTES) for each in pictures]
        except RowError as error:
            hint = "if this column is not for the model, pass --image-column ''"
            raise RowError(f"{error} ({hint})") from error

    def _file(self, kind: str, record: Record, value: Any, most_bytes: int) -> bytes:
        folder = (self._folder / record.file).parent if record.file else self._folder
        try:
            if not isinstance(value, str) or value.startswith(("http://", "https://")):
                cause = "must be a file's path or a data: URL"
            elif value.startswith("data:"):
                return b64decode(value.partition(";base64,")[2] or "?", validate=True)
            elif not (path := folder / value.strip()).is_file():
                cause = "is not a file"
            elif path.stat().st_size > most_bytes:
                cause = f"is larger than {most_bytes >> 20} MiB"
            else:
                return path.read_bytes()
        except ValueError:
            cause = "is not valid base64"
        except OSError as error:
            cause = f"cannot be read: {error.strerror}"
        raise RowError(f"the {kind} {brief(value)} {cause}")


def _text(column: str, value: Any) -> str:
    if value is None:
        raise RowError(f"no {column}")
    if not isinstance(value, str):
        raise RowError(f"the {column} must be text, not {brief(value)}")
    return value

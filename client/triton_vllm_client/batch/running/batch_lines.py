"""OpenAI's batch lines as rows. Each names its own route and model, and holds its own settings."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from triton_vllm_client import Client, ModelStatus
from triton_vllm_client.batch.errors import JobError, RowError
from triton_vllm_client.batch.reading.records import Record
from triton_vllm_client.batch.rows import Row
from triton_vllm_client.batch.running.ordering import Likeness, likeness_of_line
from triton_vllm_client.batch.running.requests import MAX_AUDIO_BYTES, RequestBuilder
from triton_vllm_client.batch.running.server import language_models, reach
from triton_vllm_client.batch.settings import JobSettings
from triton_vllm_client.batch.tasks import RowRequest
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.model_names import Target, name_targets
from triton_vllm_protocol.openai_batch import BatchRequest, is_request, read_request
from triton_vllm_protocol.tasks import TRANSCRIPTIONS, TRANSLATIONS
from triton_vllm_protocol.values import brief


class BatchLineBuilder(RequestBuilder):
    def __init__(self, settings: JobSettings, folder: Path) -> None:
        super().__init__(settings, folder)
        self._targets: dict[str, Target] | None = None  # until the server has been asked

    def check_columns(self, columns: Sequence[str]) -> str | None:
        return None if is_request(columns) else "these are no longer OpenAI's batch lines"

    def names_files(self, columns: Sequence[str]) -> bool:
        return True

    def remarks(self, columns: Sequence[str], records: Iterable[Record]) -> Iterator[str]:
        yield "these are OpenAI's batch lines, so the results are in OpenAI's output format"

    async def check_server(self, client: Client, records: Iterable[Record]) -> ModelStatus | None:
        """A line with an unknown model fails alone, but a file with no known one does not start."""
        self._targets = name_targets(await reach(language_models(client)))
        unknown = None
        for record in records:
            try:
                return self._target(read_request(record.fields)).status
            except RowError as error:
                unknown = unknown or error
            except InvalidArgumentError:
                continue
        if unknown:
            remedy = "" if self.settings.model else "; --model NAME runs every line on that one"
            raise JobError(f"{unknown}{remedy}")
        return None

    def likeness(self, row: Row) -> Likeness:
        try:
            like = likeness_of_line(line := read_request(row.record.fields))
        except InvalidArgumentError:
            return Likeness(size=len(row.record.fingerprint))
        is_sound = line.url in (TRANSCRIPTIONS, TRANSLATIONS)  # whose path depends on its shard
        return like._replace(identity=None) if is_sound else like

    def build(self, row: Row) -> RowRequest:
        if row.record.fault:
            raise RowError(row.record.fault)
        try:
            line = read_request(row.record.fields)
        except InvalidArgumentError as error:
            raise RowError(error.message) from error
        body, sound = line.body, b""
        if line.url in (TRANSCRIPTIONS, TRANSLATIONS):  # as `vllm run-batch` takes them
            fields = msgspec.json.decode(body)
            sound = self._file(
                "file_url", row.record, fields.pop("file_url", None), MAX_AUDIO_BYTES
            )
            body = msgspec.json.encode(fields)
        arguments = {"path": line.url, "body": body, "file": sound}
        shown = f"POST {line.url} {body.decode()}"
        request = RowRequest(shown, "", None, arguments, [sound] if sound else [])
        if self._targets is not None:
            target = self._target(line)
            request.adapter = target.lora
            arguments |= {"model": target.status.name, "reply_model": target.name}
        return request

    def _target(self, line: BatchRequest) -> Target:
        targets = self._targets or {}
        name = self.settings.model or line.model or JobSettings().model
        if not (self.settings.model or line.model or name in targets):
            models = {target.status.name for target in targets.values()}
            name = models.pop() if len(models) == 1 else name
        if name not in targets:
            served = ", ".join(each.name for each in targets.values() if each.listed) or "none"
            raise RowError(f"the server has no model or adapter {brief(name)} (it has {served})")
        return targets[name]

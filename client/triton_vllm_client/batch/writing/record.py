"""`RESULTS.job.json`: what job the results beside it came from."""

import os
from pathlib import Path
from typing import Final

import msgspec
from msgspec import Struct

from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.settings import Settings
from triton_vllm_client.batch.writing.results_file import sync_folder

FORMAT_VERSION: Final = 1


class Input(Struct, frozen=True, kw_only=True):
    name: str
    rows: int
    limited: bool  # `--limit` may have left rows out
    sha256: str


class ServedModel(Struct, frozen=True):
    source: str
    default_adapter: str | None

    def __str__(self) -> str:
        return self.source + (f" with {self.default_adapter}" if self.default_adapter else "")


class Retried(Struct, frozen=True, kw_only=True):
    served_model: ServedModel | None
    settings: Settings


class JobRecord(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    results_format: str
    input: Input
    served_model: ServedModel | None  # None where the server does not say
    settings: Settings
    retries: list[Retried] = []  # one for each `--retry-failed`

    @property
    def latest_settings(self) -> Settings:
        return self.retries[-1].settings if self.retries else self.settings


class _Version(Struct):
    format_version: int


def read_record(path: Path) -> JobRecord | None:
    try:
        data = path.read_bytes()
        version = msgspec.json.decode(data, type=_Version).format_version
        if version != FORMAT_VERSION:
            raise JobError(
                f"{path.name} has format version {version}, and this llm-client reads "
                f"{FORMAT_VERSION}; continue with the release that wrote it"
            )
        return msgspec.json.decode(data, type=JobRecord)
    except FileNotFoundError:
        return None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise JobError(f"{path.name} is damaged ({error}); the job cannot be continued") from error


def write_record(path: Path, record: JobRecord) -> None:
    new_path = path.with_suffix(".new")
    new_path.unlink(missing_ok=True)
    with new_path.open("xb") as file:
        file.write(msgspec.json.format(msgspec.json.encode(record)) + b"\n")
        file.flush()
        os.fsync(file.fileno())
    new_path.replace(path)
    sync_folder(path.parent)

"""The files that a folder or a pattern stands for, read as one input."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence

from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.reading.formats import format_by_name, read_records
from triton_vllm_client.batch.reading.records import Note, Reading, Record

# Hidden files, Spark's markers, and the lock file of a workbook that is open.
_NOT_DATA = re.compile(r"[._]|~\$")


def find_shards(
    names: Sequence[str], named_format: str | None, is_results: Callable[[str], bool], note: Note
) -> list[str]:
    """A name that is neither a folder nor a pattern stands for itself."""
    paths: list[str] = []
    for name in names:
        if os.path.isdir(name):
            found = _matches(os.path.join(glob.escape(name), "*"), is_results)
            paths += _data_files(name, found, named_format, note)
        elif os.path.lexists(name) or glob.escape(name) == name:
            paths.append(name)
        elif found := list(filter(os.path.isfile, _matches(name, is_results))):
            paths += found
        else:
            raise JobError(f"no file matches {name}")
    return paths


def read_shards(paths: Sequence[str], reading: Reading) -> Iterator[Record]:
    if len(paths) == 1:
        return read_records(paths[0], reading)
    return (
        Record(record.line, record.fields, record.fault, name)
        for path, name in zip(paths, map(os.path.normpath, paths), strict=True)
        for record in read_records(path, reading)
    )


def _matches(pattern: str, is_results: Callable[[str], bool]) -> list[str]:
    paths = glob.glob(os.path.expanduser(pattern), recursive=True)
    wanted = (p for p in paths if not (_NOT_DATA.match(os.path.basename(p)) or is_results(p)))
    return sorted(wanted, key=_name_order)


def _name_order(path: str) -> tuple[str, str]:
    """`part-2` comes before `part-10`."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(30), path), path


def _data_files(folder: str, paths: list[str], named_format: str | None, note: Note) -> list[str]:
    kinds = {path: named_format or format_by_name(path) for path in filter(os.path.isfile, paths)}
    data = [path for path, kind in kinds.items() if kind]
    if not data:
        pattern = os.path.join(folder, "**", "*.parquet")
        remedy = f"pass --input-format, or a pattern such as '{pattern}'"
        raise JobError(f"{folder} holds no file of a known format; {remedy}")
    for path in data:
        if kinds[path] != kinds[data[0]]:
            pattern = os.path.join(folder, "*" + os.path.splitext(path)[1])
            raise JobError(
                f"{folder} mixes formats, as in {data[0]} and {path}; "
                f"name the files with a pattern, such as '{pattern}'"
            )
    if skipped := [os.path.basename(path) for path in paths if not kinds.get(path)]:
        more = f" and {len(skipped) - 3:,} more" if len(skipped) > 3 else ""
        note(f"{folder}: skipped {', '.join(skipped[:3])}{more}")
    return data

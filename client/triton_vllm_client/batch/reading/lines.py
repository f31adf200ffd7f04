"""Bytes to lines of text: UTF-8, UTF-16 or Windows-1252, with any line end."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from itertools import count
from typing import Final

from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.reading.records import MAX_ROW_CHARACTERS

_NOT_TEXT: Final = {
    b"PK\x03\x04": "a workbook or ZIP archive; save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document; save it as CSV",
    b"\x1f\x8b": "compressed; unpack it, or pipe it to --input-prompts -",
    b"PAR1\x15": "Parquet; pass --input-format parquet",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
# Western text has neither long runs of accented letters nor valid UTF-8 beside them.
_NOT_WESTERN = re.compile("[\udc80-\udcff]{5}|[^\x00-\x7f\udc80-\udcff]")


def read_lines(
    file: io.BufferedReader, encoding: str | None, note: Callable[[str], None]
) -> Iterator[str]:
    """Yield lines that end in "\\n", but for the last. Only LF, CRLF and CR end a line."""
    head = file.peek(8)
    for magic, kind in _NOT_TEXT.items():
        if head.startswith(magic):
            raise JobError(f"the file is {kind}")
    codec = encoding or _codec(head)
    errors = "surrogateescape" if codec == "utf-8" and not encoding else "strict"
    noted = False
    with io.TextIOWrapper(file, codec, errors) as text:
        for number in count(1):
            try:
                line = text.readline(MAX_ROW_CHARACTERS + 1)
            except UnicodeError as error:
                raise JobError(
                    f"line {number} or one soon after it is not {codec}; pass --encoding"
                ) from error
            if not line:
                return
            if len(line) > MAX_ROW_CHARACTERS:
                raise JobError(f"line {number} is longer than {MAX_ROW_CHARACTERS:,} characters")
            line = line.removeprefix("\ufeff")  # joined files have one at each seam
            if not line.isascii() and _UNDECODED.search(line):
                line = _as_windows_1252(line, number)
                if not noted:
                    note(f"line {number} is not UTF-8; read as Windows-1252 (see --encoding)")
                    noted = True
            yield line


def _codec(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if not any(head[1:8:2]) and head[1:2]:
        return "utf-16-le"
    return "utf-16-be" if head.startswith(b"\0") else "utf-8"


def _as_windows_1252(line: str, number: int) -> str:
    try:
        if not _NOT_WESTERN.search(line):
            return line.encode("utf-8", "surrogateescape").decode("cp1252")
    except UnicodeDecodeError:
        pass
    raise JobError(
        f"line {number} is neither UTF-8 nor plainly Windows-1252; "
        "name the file's encoding, as in --encoding cp1251"
    )

"""Bytes to lines of text, in any encoding and with any line end."""

import codecs
import io
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO, Final

from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.reading.records import MAX_ROW_CHARACTERS, Note

_NOT_TEXT: Final = {
    b"PK\x03\x04": "a ZIP archive or a workbook; unpack it, or pass --input-format xlsx",
    b"\xd0\xcf\x11\xe0": "an old or encrypted Office document; save it as .xlsx or CSV",
    b"\xfd7zXZ\0": "compressed with xz; unpack it, or pipe it to --input-prompts -",
    b"BZh91AY&SY": "compressed with bzip2; unpack it, or pipe it to --input-prompts -",
    b"PAR1\x15": "Parquet; pass --input-format parquet",
}
_REMEDY: Final = "name the file's encoding, as in --encoding cp1250"
_BLOCK_BYTES: Final = 1 << 18


def read_text(file: IO[bytes], encoding: str | None, note: Note) -> Iterator[str]:
    """Yield the text in blocks. LF, CRLF and CR all become "\\n"."""
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    number = 1
    try:
        for text in map(line_ends.decode, _decode(_blocks(file), encoding, note)):
            number += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        number += error.object.count(b"\n", 0, error.start)
        raise JobError(f"line {number} is not {error.encoding}; {_REMEDY}") from error
    except UnicodeError as error:  # as when --encoding utf-16 finds no byte-order mark
        raise JobError(f"{error}; {_REMEDY}") from error
    yield line_ends.decode("", final=True)


def split_lines(blocks: Iterable[str]) -> Iterator[str]:
    """Yield lines that end in "\\n", but for the last."""
    number, rest = 1, ""
    for text in blocks:
        first, *others = text.split("\n")
        rest += first
        if len(rest) > MAX_ROW_CHARACTERS:
            raise JobError(f"line {number} is longer than {MAX_ROW_CHARACTERS:,} characters")
        *lines, rest = rest, *others
        number += len(lines)
        # Joined files have a byte-order mark at each seam.
        yield from (line.removeprefix("\ufeff") + "\n" for line in lines)
    if rest := rest.removeprefix("\ufeff"):
        yield rest


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    block = file.read(_BLOCK_BYTES)
    for magic, kind in _NOT_TEXT.items():
        if block.startswith(magic):
            raise JobError(f"the file is {kind}")
    yield block
    while len(block) == _BLOCK_BYTES:  # a terminal gives its end only once
        yield (block := file.read(_BLOCK_BYTES))


def _decode(blocks: Iterator[bytes], encoding: str | None, note: Note) -> Iterator[str]:
    for block in blocks:
        # Plain ASCII gives nothing to go by yet. UTF-16 is not plain: it begins with NULs.
        if not encoding and block.isascii() and b"\0" not in block[:8]:
            yield block.decode()
        else:
            block += next(blocks, b"")
            encoding = encoding or _detect(block, note)
            yield from codecs.iterdecode(chain([block], blocks), encoding)


def _detect(data: bytes, note: Note) -> str:
    from chardet import EncodingEra, detect

    eras = EncodingEra.MODERN_WEB | EncodingEra.LEGACY_ISO
    found = detect(data, False, eras, max_bytes=len(data), prefer_superset=True, compat_names=False)
    if not (encoding := found["encoding"]):
        raise JobError(f"the file does not look like text; if it is, {_REMEDY}")
    if not encoding.startswith("utf"):
        note(f"not UTF-8, so read as {encoding}; if that is wrong, {_REMEDY}")
    return encoding

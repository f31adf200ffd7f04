"""Reads a form with one file as it arrives, so that the file needs neither memory nor a disk."""

from collections.abc import AsyncIterator
from typing import Final

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from triton_vllm_gateway.http.body import read_parts
from triton_vllm_gateway.http.errors import HttpRefusal
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.store.files import CHUNK_BYTES
from triton_vllm_protocol.errors import InvalidArgumentError

MAX_FILE_BYTES: Final = 200 << 20
_MAX_OTHER_BYTES: Final = 64 << 10


class Upload:
    """`fields` and `filename` are known in full once `chunks` has ended."""

    def __init__(self, request: ApiRequest) -> None:
        kind, options = parse_options_header(request.headers.get("content-type"))
        if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
            raise InvalidArgumentError(
                "the body must be multipart/form-data, with file and purpose"
            )
        if request.headers.get("content-encoding", "identity") != "identity":
            raise HttpRefusal(415, "an upload takes no Content-Encoding")
        _check_size(int(request.headers.get("content-length", 0)) - _MAX_OTHER_BYTES)
        self.filename: str | None = None
        self._request, self._boundary = request, options[b"boundary"]
        self._fields: dict[str, bytearray] = {}
        self._file = self._part = bytearray()
        self._header = bytearray()  # its name and value, with nothing between
        self._has_ended = False

    @property
    def fields(self) -> dict[str, str]:
        return {name: value.decode(errors="replace") for name, value in self._fields.items()}

    async def chunks(self) -> AsyncIterator[bytes]:
        received = passed_on = 0
        try:
            parser = self._parser()
            async for part in read_parts(self._request):
                parser.write(part)
                received += len(part)
                _check_size(size := passed_on + len(self._file))
                if received - size > _MAX_OTHER_BYTES:
                    raise HttpRefusal(413, f"the form exceeds {_MAX_OTHER_BYTES} bytes beside file")
                while len(self._file) >= CHUNK_BYTES:
                    yield bytes(self._file[:CHUNK_BYTES])
                    del self._file[:CHUNK_BYTES]
                    passed_on += CHUNK_BYTES
        except FormParserError as error:
            raise InvalidArgumentError(f"the form is malformed: {error}") from None
        if not self._has_ended:
            raise InvalidArgumentError("the form is cut short")
        if not (passed_on or self._file):
            raise InvalidArgumentError("file is missing or empty")
        if self._file:
            yield bytes(self._file)

    def _parser(self) -> MultipartParser:
        def add_to_header(data: bytes, start: int, end: int) -> None:
            self._header += data[start:end]

        return MultipartParser(
            self._boundary,
            {
                "on_part_begin": lambda: setattr(self, "_part", bytearray()),
                "on_header_field": add_to_header,
                "on_header_value": add_to_header,
                "on_header_end": self._read_header,
                "on_part_data": lambda data, start, end: self._part.extend(data[start:end]),
                "on_end": lambda: setattr(self, "_has_ended", True),
            },
        )

    def _read_header(self) -> None:
        header, self._header = bytes(self._header), bytearray()
        if not header.lower().startswith(b"content-disposition"):
            return
        options = parse_options_header(header)[1]
        if (name := options.get(b"name", b"").decode(errors="replace")) != "file":
            self._fields[name] = self._part
        elif self.filename is not None:
            raise InvalidArgumentError("file is given twice")
        else:
            given = options.get(b"filename", b"").decode(errors="replace")
            self.filename, self._part = given.replace("\0", "")[:255], self._file


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise HttpRefusal(413, f"file is larger than {MAX_FILE_BYTES >> 20} MB")

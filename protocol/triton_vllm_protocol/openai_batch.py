"""The lines of OpenAI's batch files: a request in, its outcome out."""

import secrets
from collections.abc import Collection
from typing import Any, Final

import msgspec
from msgspec import Struct

from triton_vllm_protocol.dialects.routes import ROUTES
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.values import brief, parse_json, refusal, string

_CUSTOM_ID: Final = string(1, 512)
_URL: Final = string(1, 1024)
_NAME: Final = string(0, 1024)
_STREAM_FIELDS: Final = ("stream", "stream_options")
# Legal in JSON, but line ends to some readers and commands to some terminals.
_ESCAPES: Final = {code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), 0x2028, 0x2029)}


class BatchRequest(Struct, frozen=True):
    custom_id: str
    url: str  # a path, such as /v1/chat/completions; the caller checks that it serves it
    model: str | None
    body: bytes  # JSON, which asks for a whole answer


def is_request(names: Collection[str]) -> bool:
    """Whether an object with these keys is meant as a request line."""
    return all(name in names for name in ("custom_id", "url", "body"))


def parse_request(line: str | bytes) -> BatchRequest:
    """Raises `InvalidArgumentError`, naming the field. The caller adds the line's number."""
    return read_request(parse_json("the line", line))


def read_request(fields: Any) -> BatchRequest:
    """Like `parse_request`, for a line that has been decoded."""
    if type(fields) is not dict:
        raise refusal("the line", "a JSON object", fields)
    for name in ("custom_id", "url", "body"):
        if fields.get(name) is None:
            raise InvalidArgumentError(f"the line has no {name}")
    if str(method := fields.get("method") or "POST").upper() != "POST":
        raise refusal("method", "'POST'", method)
    if not (url := _URL("url", fields["url"])).startswith("/"):
        raise refusal("url", "a path, such as '/v1/chat/completions'", url)
    if type(body := fields["body"]) is not dict:
        raise refusal("body", "a JSON object", body)
    if body.get("stream"):
        raise InvalidArgumentError(f"a batch cannot stream, but stream is {brief(body['stream'])}")
    model = None if body.get("model") is None else _NAME("model", body["model"])
    whole = {name: value for name, value in body.items() if name not in _STREAM_FIELDS}
    if url in ROUTES and ROUTES[url].streams_unasked:
        whole["stream"] = False
    return BatchRequest(
        _CUSTOM_ID("custom_id", fields["custom_id"]), url, model, msgspec.json.encode(whole)
    )


def response_line(custom_id: str, status_code: int, body: bytes) -> bytes:
    """The line for a request that got an HTTP answer, good or bad. `body` is its JSON."""
    token = secrets.token_hex(16)
    # Only between JSON's tokens can a line end be, so none of these is in a text.
    one_line = msgspec.Raw(body.translate(None, b"\r\n"))
    response = {"status_code": status_code, "request_id": f"req_{token}", "body": one_line}
    return _line(token, custom_id, response, None)


def error_line(custom_id: str | None, code: str, message: str) -> bytes:
    """The line for a request that got no answer, with a code such as `batch_expired`."""
    return _line(secrets.token_hex(16), custom_id, None, {"code": code, "message": message})


def json_line(value: Any) -> bytes:
    """One line of JSON Lines, with its line end."""
    line = msgspec.json.encode(value) + b"\n"
    if line.isascii() and b"\x7f" not in line:
        return line
    return line.decode().translate(_ESCAPES).encode()


def _line(token: str, custom_id: str | None, response: Any, error: Any) -> bytes:
    return json_line(
        {"id": f"batch_req_{token}", "custom_id": custom_id, "response": response, "error": error}
    )

"""A client's settings, checked when they are made."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.values import brief, refusal

Metadata = tuple[tuple[str, str], ...]

KEY_VARIABLE: Final = "TRITON_VLLM_API_KEY"
_METADATA_KEY: Final = re.compile(r"(?!grpc-)[0-9a-z_.-]+(?<!-bin)")
_METADATA_VALUE: Final = re.compile(r"[ -~]*")


@dataclass(frozen=True)
class Retry:
    """How long a call bears with servers that are down or overloaded. Times are in seconds."""

    max_wait: float = 120.0
    """The most that one call spends waiting between tries. 0 turns retries off."""

    continue_streams: bool = True
    """Go on with a broken stream from the tokens already received, where that is exact."""

    resume_wait: float | None = None
    """If set, takes the place of `max_wait` for a stream that has delivered text. Any call waits
    this long for an engine that is being rebuilt."""

    connect_wait: float = 2.0
    """Takes the place of `max_wait` until some server has answered this client."""

    max_silence: float = 20.0
    """A server that answers no status probe for this long is taken for dead."""

    batch_job: bool = False
    """All the calls are one job's, which wants every answer and minds no delay. `max_wait` runs
    only while none of them makes progress, a call that may be killing servers has its last try
    with no other, and a stream that cannot be continued starts over."""

    def __post_init__(self) -> None:
        times = {"max_wait": 0, "resume_wait": 0, "connect_wait": 0, "max_silence": 2}
        for name, least in times.items():
            if (value := getattr(self, name)) is None and name == "resume_wait":
                continue
            if type(value) not in (int, float) or not value >= least:
                raise refusal(name, f"a number of seconds, at least {least}", value)
        for name in ("continue_streams", "batch_job"):
            if type(value := getattr(self, name)) is not bool:
                raise refusal(name, "True or False", value)


@dataclass(frozen=True)
class TLS:
    """PEM files. They are read again for each connection, so they can be rotated in place."""

    ca_file: str | os.PathLike[str] | None = None
    """The authorities to trust, if not gRPC's public ones."""

    cert_file: str | os.PathLike[str] | None = None
    """With `key_file`, this client's identity for mutual TLS."""

    key_file: str | os.PathLike[str] | None = None

    server_name: str | None = None
    """The name that the server's certificate must bear, if not the URL's host."""

    def __post_init__(self) -> None:
        if (self.cert_file is None) != (self.key_file is None):
            raise InvalidArgumentError("a client certificate and its key must be given together")
        name = self.server_name
        if name is not None and not (isinstance(name, str) and re.fullmatch(r"[!-~]+", name)):
            raise refusal("server_name", "a host name", name)
        self._try_files()

    def _try_files(self) -> None:
        """gRPC reports a bad file only as a failed connection, so let OpenSSL read them first."""
        import ssl

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            if self.ca_file is not None:
                context.load_verify_locations(self.ca_file)
        except (OSError, TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"cannot use {str(self.ca_file)!r} as a PEM file of authorities: {error}"
            ) from None
        try:
            if self.cert_file is not None:
                context.load_cert_chain(self.cert_file, self.key_file, password="")
        except (OSError, TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"cannot use {str(self.cert_file)!r} and {str(self.key_file)!r} as a PEM "
                f"certificate and its unencrypted key: {error}"
            ) from None


def check_metadata(metadata: Mapping[str, str]) -> Metadata:
    """Return the pairs as gRPC takes them. Values are secrets, so no error shows one."""
    if not isinstance(metadata, Mapping):
        raise InvalidArgumentError("metadata must be a mapping of names to values")
    for key, value in metadata.items():
        if not isinstance(key, str) or not _METADATA_KEY.fullmatch(key.lower()):
            raise InvalidArgumentError(
                "a metadata name must be made of letters, digits, '-', '_' and '.', "
                "and neither start with 'grpc-' nor end with '-bin'"
            )
        if not isinstance(value, str) or not _METADATA_VALUE.fullmatch(value):
            raise InvalidArgumentError(f"metadata {brief(key)} must be printable ASCII text")
    return tuple((key.lower(), value) for key, value in metadata.items())


def with_api_key(metadata: Metadata, api_key: str | None) -> Metadata:
    """The environment's key yields to any that is given, in either way."""
    is_authorized = any(name == "authorization" for name, _ in metadata)
    if api_key and is_authorized:
        raise InvalidArgumentError("give api_key or the metadata 'authorization', not both")
    name, key = "api_key", api_key
    if api_key is None and not is_authorized:
        name, key = KEY_VARIABLE, os.environ.get(KEY_VARIABLE)
    if key is not None and not (isinstance(key, str) and _METADATA_VALUE.fullmatch(key.strip())):
        raise InvalidArgumentError(f"{name} must be printable ASCII text")
    return (*metadata, ("authorization", f"Bearer {key.strip()}")) if key else metadata

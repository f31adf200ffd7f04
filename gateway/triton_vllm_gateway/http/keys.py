"""API keys: where they come from, and whether a request shows one."""

import base64
import hashlib
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Final

from triton_vllm_gateway.http.errors import HttpRefusal

KEYS_VARIABLE: Final = "TRITON_VLLM_API_KEYS"


def load_keys(file: Path | None) -> tuple[str, ...]:
    """Raises `ValueError` for a source without keys, which must not leave the gateway open."""
    keys = [key.strip() for key in os.environ.get(KEYS_VARIABLE, "").split(",") if key.strip()]
    if KEYS_VARIABLE in os.environ and not keys:
        raise ValueError(f"{KEYS_VARIABLE} is set but holds no key")
    if file is not None:
        lines = [line.strip() for line in file.read_text(encoding="utf-8-sig").splitlines()]
        from_file = [line for line in lines if line and not line.startswith("#")]
        if not from_file:
            raise ValueError(f"{file} holds no key")
        keys += from_file
    return tuple(keys)


class KeyRing:
    """Only digests are compared, so the time taken tells neither a key's length nor its start."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = {_digest(key.encode()) for key in keys}

    def check(self, headers: Mapping[str, str]) -> None:
        if self._digests and self._digests.isdisjoint(map(_digest, _offered_keys(headers))):
            # Asked for Basic, a browser prompts for the key: right for a page, not for a script.
            scheme = "Basic" if "text/html" in headers.get("accept", "") else "Bearer"
            challenge = {"www-authenticate": f'{scheme} realm="llm-gateway"'}
            raise HttpRefusal(401, "send a valid API key as `Authorization: Bearer KEY`", challenge)


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _offered_keys(headers: Mapping[str, str]) -> list[bytes]:
    scheme, _, token = headers.get("authorization", "").encode("latin-1").partition(b" ")
    offered = [headers.get("x-api-key", "").encode("latin-1")]
    if scheme.lower() == b"bearer":
        offered.append(token.strip())
    elif scheme.lower() == b"basic":  # all that a browser or FastChat can send
        with suppress(ValueError):
            offered.append(base64.b64decode(token).partition(b":")[2])
    return offered

"""API keys: where they come from, and whose a request shows."""

import asyncio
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
        self._names: dict[bytes, asyncio.Future[str]] = {}

    async def identify(self, headers: Mapping[str, str]) -> str | None:
        """A name for the request's key that is fit for a log, or None if no key is needed."""
        if not self._digests:
            return None
        offered = map(_digest, _offered_keys(headers))
        if (digest := next((each for each in offered if each in self._digests), None)) is None:
            # Asked for Basic, a browser prompts for the key: right for a page, not for a script.
            scheme = "Basic" if "text/html" in headers.get("accept", "") else "Bearer"
            challenge = {"www-authenticate": f'{scheme} realm="llm-gateway"'}
            raise HttpRefusal(401, "send a valid API key as `Authorization: Bearer KEY`", challenge)
        if digest not in self._names:
            self._names[digest] = asyncio.get_running_loop().run_in_executor(None, _name, digest)
        return await asyncio.shield(self._names[digest])


def _name(digest: bytes) -> str:
    """The same in every gateway. A password hash, so that each guess at a weak key is costly."""
    slow = hashlib.scrypt(digest, salt=b"triton-vllm caller", n=1 << 14, r=8, p=1, dklen=6)
    return f"key-{slow.hex()}"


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

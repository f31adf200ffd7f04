"""The keys that hold now, from every source, and whose a request shows."""

import asyncio
import base64
import hashlib
import logging
import math
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Final

from triton_vllm_gateway.keys import store
from triton_vllm_gateway.keys.store import ANONYMOUS, Key, digest_of
from triton_vllm_gateway.settings import GatewaySettings
from triton_vllm_gateway.store.database import Database, DatabaseAwayError
from triton_vllm_protocol.dialects.errors import HttpRefusal

logger: Final = logging.getLogger(__name__)

_FRESH_SECONDS: Final = 0.2  # so that guesses cannot flood the database


class KeyRing:
    """Only digests are compared, so the time taken tells neither a key's length nor its start."""

    def __init__(self, database: Database, settings: GatewaySettings) -> None:
        self.are_required = bool(settings.api_keys or settings.api_key_file)
        self._database = database
        self._settings = settings
        self._listed: set[bytes] = set()
        self._named: dict[bytes, asyncio.Future[Key]] = {}
        self._file_fault = ""
        self._stored: dict[bytes, Key] | None = None  # None until the database has answered
        self._loading: asyncio.Task[None] | None = None
        self._loaded_as_of = -math.inf
        self._list(keys_in_file(settings.api_key_file) if settings.api_key_file else [])

    async def identify(self, headers: Mapping[str, str]) -> Key:
        if self._stored is not None and not self.are_required:
            return ANONYMOUS
        digests = list(map(digest_of, _offered_keys(headers)))
        if key := await self._known(digests):
            return key
        await self.catch_up()  # a key may be tried the moment that it is made
        if self._stored is None:
            raise DatabaseAwayError("the gateway cannot read its keys from its database")
        if key := await self._known(digests) if self.are_required else ANONYMOUS:
            return key
        # Asked for Basic, a browser prompts for the key: right for a page, not for a script.
        scheme = "Basic" if "text/html" in headers.get("accept", "") else "Bearer"
        challenge = {"www-authenticate": f'{scheme} realm="llm-gateway"'}
        if not self._stored.keys().isdisjoint(digests):
            raise HttpRefusal(401, "this API key has expired", challenge)
        raise HttpRefusal(401, "send a valid API key as `Authorization: Bearer KEY`", challenge)

    async def of_owner(self, owner: str) -> Key | None:
        """The key that work of this owner's runs under, if that still holds."""
        if not self.are_required:
            return ANONYMOUS if self._stored is not None and owner == ANONYMOUS.owner else None
        for key in (self._stored or {}).values():
            if key.owner == owner and not key.has_expired:
                return key
        listed = [await self._listed_key(digest) for digest in self._listed]
        return next((key for key in listed if key.owner == owner), None)

    async def reload_file(self) -> None:
        """A file that cannot be read holds no key, so that removing it revokes them."""
        if not (file := self._settings.api_key_file):
            return
        try:
            self._list(await asyncio.to_thread(keys_in_file, file))
            self._file_fault = ""
        except (OSError, ValueError) as error:
            self._list([])
            if self._file_fault != str(error):
                logger.warning("no key of --api-key-file holds now: %s", error)
            self._file_fault = str(error)

    async def reload_database(self) -> None:
        """While the database is away, the keys stay as they were."""
        if self._loading is None or self._loading.done():
            self._loading = asyncio.create_task(self._load())
        await asyncio.shield(self._loading)

    async def catch_up(self) -> None:
        """Wait for a load that begins after now."""
        now = time.monotonic()
        while self._database.is_up and self._loaded_as_of < now:
            await asyncio.sleep(self._loaded_as_of + _FRESH_SECONDS - time.monotonic())
            if self._loaded_as_of < now:
                await self.reload_database()

    async def _load(self) -> None:
        began = time.monotonic()
        with suppress(DatabaseAwayError):
            stored = await self._database.read(store.load) if self._database.exists else {}
            self.are_required |= bool(stored)
            self._stored = {digest: key for digest, key in stored.items() if not key.revoked_at}
        self._loaded_as_of = began

    def _list(self, from_file: list[str]) -> None:
        self._listed = {digest_of(key.encode()) for key in (*self._settings.api_keys, *from_file)}

    async def _known(self, digests: list[bytes]) -> Key | None:
        for digest in digests:
            if self._stored and (key := self._stored.get(digest)) and not key.has_expired:
                return key
            if digest in self._listed:
                return await self._listed_key(digest)
        return None

    async def _listed_key(self, digest: bytes) -> Key:
        if digest not in self._named:
            self._named[digest] = asyncio.get_running_loop().run_in_executor(None, _name, digest)
        return await asyncio.shield(self._named[digest])


def _name(digest: bytes) -> Key:
    """The same in every gateway. A password hash, so that each guess at a weak key is costly."""
    slow = hashlib.scrypt(digest, salt=b"triton-vllm caller", n=1 << 14, r=8, p=1, dklen=16).hex()
    return Key(f"key-{slow[:12]}", owner=slow)


def _offered_keys(headers: Mapping[str, str]) -> list[bytes]:
    scheme, _, token = headers.get("authorization", "").encode("latin-1").partition(b" ")
    offered = [headers.get("x-api-key", "").encode("latin-1")]
    if scheme.lower() == b"bearer":
        offered.append(token.strip())
    elif scheme.lower() == b"basic":  # all that a browser or FastChat can send
        with suppress(ValueError):
            offered.append(base64.b64decode(token).partition(b":")[2])
    return offered


KEYS_VARIABLE: Final = "TRITON_VLLM_API_KEYS"


def keys_in_variable() -> list[str]:
    """Raises `ValueError` for a source without keys, which must not leave the gateway open."""
    keys = [key.strip() for key in os.environ.get(KEYS_VARIABLE, "").split(",") if key.strip()]
    if KEYS_VARIABLE in os.environ and not keys:
        raise ValueError(f"{KEYS_VARIABLE} is set but holds no key")
    return keys


def keys_in_file(file: Path) -> list[str]:
    """Likewise."""
    try:
        lines = [line.strip() for line in file.read_text(encoding="utf-8-sig").splitlines()]
    except UnicodeError:
        raise ValueError(f"{file} is not UTF-8 text") from None
    if keys := [line for line in lines if line and not line.startswith("#")]:
        return keys
    raise ValueError(f"{file} holds no key")

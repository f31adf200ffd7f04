"""Adding, changing and ending keys, for the command line and the `/admin` routes alike.

`by` is the name of the key that asks, and `given` holds `SETTINGS` as they came from outside.
"""

import contextlib
import re
import secrets
import time
from datetime import UTC, date, datetime, timedelta
from typing import Any, Final

import msgspec
from sqlalchemy import Connection, update

from triton_vllm_gateway.admin.journal import record
from triton_vllm_gateway.batches import store as batches
from triton_vllm_gateway.keys.store import ANONYMOUS, Key, digest_of, keys, load
from triton_vllm_gateway.store.tables import upsert
from triton_vllm_protocol.carrier import MAX_WEIGHT
from triton_vllm_protocol.errors import InvalidArgumentError, NotFoundError
from triton_vllm_protocol.values import (
    Reader,
    boolean,
    brief,
    fault_in,
    integer,
    list_of,
    read_fields,
    refusal,
    suggest,
)

_NAME: Final = re.compile(r"\w[\w.@+-]{0,63}")
_RESERVED: Final = re.compile(rf"{ANONYMOUS.name}|key-[0-9a-f]{{12}}")
_DAY: Final = 86_400


def key_name(name: str, value: Any) -> str:
    if type(value) is not str or not _NAME.fullmatch(value):
        allowed = "1 to 64 letters, digits and _ . @ + -, with a letter or digit first"
        raise refusal(name, allowed, value)
    if _RESERVED.fullmatch(value):
        raise fault_in(name, f"is {value!r}, a name that the gateway itself gives")
    return value


def model_name(name: str, value: Any) -> str:
    if type(value) is not str or not 0 < len(value) <= 256 or not value.isprintable():
        raise refusal(name, "a model's name", value)
    return value


def expiry(name: str, value: Any) -> float:
    """A day holds until its end in UTC."""
    if type(value) is str and re.fullmatch(r"[0-9]{1,5}d", value):
        return time.time() + int(value[:-1]) * _DAY
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        end = date.fromisoformat(value) + timedelta(days=1)
        return datetime(end.year, end.month, end.day, tzinfo=UTC).timestamp()
    raise refusal(name, "a day, such as 2030-12-31, or a number of days, such as 90d", value)


SETTINGS: Final[dict[str, Reader[Any]]] = {
    "admin": boolean,
    "models": list_of(model_name, 1024),
    "weight": integer(1, MAX_WEIGHT),
    "cache_group": key_name,
    "requests_per_minute": integer(1, 10**6),
    "tokens_per_minute": integer(1, 10**12),
    "tokens_per_month": integer(1, 10**15),
    "expires": expiry,
}
"""A null gives one its default."""


def add(db: Connection, by: str, name: str, given: dict[str, Any]) -> dict[str, Any]:
    name = key_name("name", name)
    if any(key.name == name and not key.revoked_at for key in load(db).values()):
        raise InvalidArgumentError(f"there is a key {brief(name)} already; revoke it first")
    key = msgspec.structs.asdict(Key(name, secrets.token_hex(16), created_at=time.time()))
    secret, digest = _new_secret()
    row = {each: key[each] for each in key if each in keys.c} | _columns(given)
    db.execute(upsert(db, keys), row | {"digest": digest})
    record(db, by, f"added the key {name}{_in_words(given)}")
    return _describe(_find(db, name)) | {"secret": secret}


def change(db: Connection, by: str, name: str, given: dict[str, Any]) -> dict[str, Any]:
    if not (columns := _columns(given)):
        raise InvalidArgumentError(f"name a setting to change: {', '.join(SETTINGS)}")
    _update(db, name, columns)
    record(db, by, f"changed the key {name}{_in_words(given)}")
    return _describe(_find(db, name))


def rotate(db: Connection, by: str, name: str) -> dict[str, Any]:
    secret, digest = _new_secret()
    _update(db, name, {"digest": digest})
    record(db, by, f"gave the key {name} a new secret")
    return _describe(_find(db, name)) | {"secret": secret}


def revoke(db: Connection, by: str, name: str) -> dict[str, Any]:
    """Its row stays, so that keys stay required."""
    if not (key := _find(db, name)).revoked_at:
        _update(db, name, {"revoked_at": time.time()})
        record(db, by, f"revoked the key {name}")
    batches.cancel_all(db, key.owner)
    return _describe(_find(db, name))


def show(db: Connection) -> dict[str, Any]:
    return {"data": list(map(_describe, load(db).values()))}


def _columns(given: dict[str, Any]) -> dict[str, Any]:
    read, usual = read_fields("a key", given, SETTINGS), Key("", "")
    columns = {name: "expires_at" if name == "expires" else name for name in given}
    return {column: read.get(name, getattr(usual, column)) for name, column in columns.items()}


def _update(db: Connection, name: str, columns: dict[str, Any]) -> None:
    if _find(db, name).revoked_at:
        raise InvalidArgumentError(f"the key {brief(name)} is revoked; add a new one")
    db.execute(update(keys).where(keys.c.name == name).values(columns))


def _find(db: Connection, name: str) -> Key:
    known = {key.name: key for key in load(db).values()}
    if name not in known:
        raise NotFoundError(f"there is no key {brief(name)}{suggest(name, known)}")
    return known[name]


def _new_secret() -> tuple[str, bytes]:
    return (secret := f"sk-{secrets.token_hex(24)}"), digest_of(secret.encode())


def _in_words(given: dict[str, Any]) -> str:
    return f": {msgspec.json.encode(given).decode()}" if given else ""


def _describe(key: Key) -> dict[str, Any]:
    state = "revoked" if key.revoked_at else "expired" if key.has_expired else "active"
    shown = ("name", *SETTINGS.keys() - {"expires"}, "created_at", "expires_at")
    used = key.month_tokens if key.tokens_per_month else None
    return {name: getattr(key, name) for name in sorted(shown)} | {
        "state": state,
        "month_tokens": used,
    }

"""`llm-gateway keys`."""

import argparse
import re
import secrets
import sys
import time
from collections.abc import Sequence
from typing import Final

from triton_vllm_gateway.flags import add_database_flag
from triton_vllm_gateway.keys import store
from triton_vllm_gateway.keys.store import ANONYMOUS, Key
from triton_vllm_gateway.store.database import FAULTS, Database
from triton_vllm_protocol.carrier import MAX_WEIGHT
from triton_vllm_protocol.errors import TritonVLLMError
from triton_vllm_protocol.flags import whole

_NAME: Final = re.compile(r"\w[\w.@+-]{0,63}")
_RESERVED: Final = re.compile(rf"{ANONYMOUS.name}|key-[0-9a-f]{{12}}")
_HEADINGS: Final = "NAME STATE CREATED ROLE WEIGHT REQUESTS/MIN TOKENS/MIN CACHE MODELS"


def main(argv: Sequence[str]) -> None:
    parser = _build_parser()
    args = parser.parse_args(argv)
    try:
        database = Database(args.database)
    except ValueError as error:
        parser.error(str(error))
    if args.action is not _add and not database.exists:
        nothing = f"llm-gateway: there are no keys, as {database.file} does not exist"
        if args.action is _revoke:
            sys.exit(nothing)
        print(nothing, file=sys.stderr)
        return
    try:
        args.action(database, args)
    except TritonVLLMError as error:
        sys.exit(f"llm-gateway: {error.message}")
    except FAULTS as fault:
        sys.exit(f"llm-gateway: cannot use {database.explain(fault)}")
    finally:
        database.close()


# fmt: off
def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="llm-gateway keys", allow_abbrev=False,
        description="Manage API keys. Running gateways follow a change within seconds.")
    commands = parser.add_subparsers(required=True, metavar="add|list|revoke")
    adding = commands.add_parser("add", help="make a key and print it, once", allow_abbrev=False)
    listing = commands.add_parser("list", help="show each key's name and settings")
    revoking = commands.add_parser("revoke", help="end a key, and cancel its batches")
    for command, action in ((adding, _add), (listing, _list), (revoking, _revoke)):
        command.set_defaults(action=action)
        add_database_flag(command.add_argument)
    revoking.add_argument("name", type=_name, metavar="NAME")
    add = adding.add_argument
    add("name", type=_name, metavar="NAME")
    add("--admin", action="store_true", help="it sees every key's usage")
    add("--model", "--models", type=_models, action="extend", default=[], metavar="NAME",
        help="confine it to this model, adapter or alias; repeatable, or with commas")
    add("--weight", type=whole(1, MAX_WEIGHT), default=1, metavar="N",
        help="its share of a busy engine, against other keys' (%(default)s)")
    add("--requests-per-minute", type=whole(1, 10**6), metavar="N", help="its limit")
    add("--tokens-per-minute", type=whole(1, 10**12), metavar="N", help="its limit")
    add("--cache-group", type=_name, metavar="NAME",
        help="share cached prefixes with the other keys of this group")
    return parser
# fmt: on


def _name(text: str) -> str:
    if _RESERVED.fullmatch(text):
        raise argparse.ArgumentTypeError(f"{text!r} is a name that the gateway itself gives")
    if not _NAME.fullmatch(text):
        allowed = "1 to 64 letters, digits and _ . @ + -, with a letter or digit first"
        raise argparse.ArgumentTypeError(f"must be {allowed}, not {text!r}")
    return text


def _models(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not (all(names) and text.isprintable()):
        raise argparse.ArgumentTypeError(f"must be models' names, not {text!r}")
    return names


def _add(database: Database, args: argparse.Namespace) -> None:
    limits = (args.requests_per_minute, args.tokens_per_minute)
    rights = (args.admin, tuple(args.model), args.weight, args.cache_group, *limits)
    with database.transaction(writes=True) as db:
        secret = store.add(db, Key(args.name, secrets.token_hex(16), *rights))
    print(secret)


def _revoke(database: Database, args: argparse.Namespace) -> None:
    with database.transaction(writes=True) as db:
        store.revoke(db, args.name)


def _list(database: Database, args: argparse.Namespace) -> None:
    with database.transaction(writes=False) as db:
        rows = [_HEADINGS.split(), *map(_cells, store.load(db).values())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _cells(key: Key) -> list[str]:
    return [
        key.name,
        "revoked" if key.revoked_at else "active",
        time.strftime("%Y-%m-%d", time.gmtime(key.created_at)),
        "admin" if key.admin else "user",
        str(key.weight),
        str(key.requests_per_minute or "-"),
        str(key.tokens_per_minute or "-"),
        key.cache_group or "own",
        ",".join(key.models) or "all",
    ]

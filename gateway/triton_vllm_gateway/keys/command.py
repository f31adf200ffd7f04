"""`llm-gateway keys`, which works on the database itself, or through a gateway."""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, Final

from triton_vllm_gateway.admin.journal import COMMAND_LINE
from triton_vllm_gateway.admin.remote import add_gateway_flags, ask, print_table
from triton_vllm_gateway.flags import add_database_flag
from triton_vllm_gateway.keys import changes
from triton_vllm_gateway.keys.changes import SETTINGS
from triton_vllm_gateway.store.database import FAULTS, Database
from triton_vllm_protocol.errors import TritonVLLMError
from triton_vllm_protocol.flags import flag_type

_HEADINGS: Final = (
    "NAME STATE CREATED ROLE WEIGHT REQUESTS/MIN TOKENS/MIN CACHE MODELS TOKENS/MONTH EXPIRES"
)
_VERBS: Final = {
    "add": "make a key and print it, once",
    "set": "change a key's settings, and keep its secret and stored data",
    "rotate": "replace a key's secret, and print the new one",
    "list": "show each key's name and settings",
    "revoke": "end a key, and cancel its batches",
}


def main(argv: Sequence[str]) -> None:
    parser = _build_parser()
    args = parser.parse_args(argv)
    given = {name: value for name, value in vars(args).items() if name in SETTINGS}
    try:
        reply = _through_gateway(args, given) if args.gateway else _in_database(args, given)
    except ValueError as error:
        parser.error(str(error))
    except TritonVLLMError as error:
        sys.exit(f"llm-gateway: {error.message}")
    if "secret" in reply:
        print(reply["secret"])
    elif args.verb in ("list", "set") and reply:
        print_table(_HEADINGS, map(_cells, reply.get("data", [reply])))


def _through_gateway(args: argparse.Namespace, given: dict[str, Any]) -> Any:
    match args.verb:
        case "add":
            return ask(args, "POST", "keys", json={"name": args.name, **given})
        case "set":
            return ask(args, "POST", "keys", args.name, json=given)
        case "rotate":
            return ask(args, "POST", "keys", args.name, "rotate")
        case "revoke":
            return ask(args, "DELETE", "keys", args.name)
    return ask(args, "GET", "keys")


def _in_database(args: argparse.Namespace, given: dict[str, Any]) -> Any:
    with closing(Database(args.database)) as database:
        if args.verb != "add" and not database.exists:
            nothing = f"there are no keys, as {database.file} does not exist"
            if args.verb != "list":
                raise TritonVLLMError(nothing)
            print(f"llm-gateway: {nothing}", file=sys.stderr)
            return {}
        try:
            with database.transaction(writes=args.verb != "list") as db:
                match args.verb:
                    case "add":
                        return changes.add(db, COMMAND_LINE, args.name, given)
                    case "set":
                        return changes.change(db, COMMAND_LINE, args.name, given)
                    case "rotate":
                        return changes.rotate(db, COMMAND_LINE, args.name)
                    case "revoke":
                        return changes.revoke(db, COMMAND_LINE, args.name)
                return changes.show(db)
        except FAULTS as fault:
            raise TritonVLLMError(f"cannot use {database.explain(fault)}") from None


def _build_parser() -> argparse.ArgumentParser:
    about = "Manage API keys. Running gateways follow a change within seconds."
    parser = argparse.ArgumentParser("llm-gateway keys", description=about, allow_abbrev=False)
    commands = parser.add_subparsers(dest="verb", required=True, metavar="|".join(_VERBS))
    for verb, about in _VERBS.items():
        command = commands.add_parser(verb, help=about, description=about, allow_abbrev=False)
        add_database_flag(command.add_argument)
        add_gateway_flags(command.add_argument, None)
        if verb != "list":
            command.add_argument("name", type=flag_type(changes.key_name), metavar="NAME")
        if verb in ("add", "set"):
            _add_settings(command)
    return parser


# fmt: off
def _add_settings(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group(
        "settings (the word none removes a limit or a group)", argument_default=argparse.SUPPRESS
    ).add_argument
    add("--admin", action=argparse.BooleanOptionalAction,
        help="it sees every key's usage, and manages keys, aliases and adapters")
    add("--model", "--models", dest="models", type=_models, action="extend", metavar="NAME",
        help="confine it to this model, adapter or alias; repeatable, or with commas")
    add("--all-models", dest="models", action="store_const", const=[], help="do not confine it")
    for name, metavar, about in (
        ("weight", "N", "its share of a busy engine, against other keys' (1)"),
        ("requests_per_minute", "N", "its limit"),
        ("tokens_per_minute", "N", "its limit"),
        ("tokens_per_month", "N", "its budget for each month in UTC, with its batches"),
        ("expires", "DAY", "its last day in UTC, or a number of days from now, such as 90d"),
        ("cache_group", "NAME", "share cached prefixes with the other keys of this group"),
    ):
        add(f"--{name.replace('_', '-')}", type=_setting(name), metavar=metavar, help=about)
# fmt: on


def _setting(name: str) -> Callable[[str], Any]:
    def check(text: str) -> Any:
        if text in ("none", "never"):
            return None
        value = flag_type(SETTINGS[name])(text)
        return text if name == "expires" else value

    return check


def _models(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not (all(names) and text.isprintable()):
        raise argparse.ArgumentTypeError(f"must be models' names, not {text!r}")
    return names


def _cells(key: dict[str, Any]) -> list[object]:
    budget, end = key["tokens_per_month"], key["expires_at"]
    return [
        key["name"],
        key["state"],
        _day(key["created_at"]),
        "admin" if key["admin"] else "user",
        key["weight"],
        key["requests_per_minute"] or "-",
        key["tokens_per_minute"] or "-",
        key["cache_group"] or "own",
        ",".join(key["models"]) or "all",
        f"{key['month_tokens']}/{budget}" if budget else "-",
        _day(end - 1) if end else "-",
    ]


def _day(seconds: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(seconds))

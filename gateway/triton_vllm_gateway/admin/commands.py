"""`llm-gateway adapters` and `llm-gateway aliases`."""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from triton_vllm_gateway.admin.remote import USUAL_GATEWAY, add_gateway_flags, ask, print_table
from triton_vllm_protocol.errors import TritonVLLMError
from triton_vllm_protocol.uploads import ADAPTER_CONFIG, ADAPTER_FILES, ADAPTER_WEIGHTS

_Action = Callable[[argparse.Namespace], object]


def adapters(argv: Sequence[str]) -> None:
    parser, command = _parser("adapters", "Manage the adapters that every replica serves.")
    adding = command("add", _add_adapter, "check a PEFT folder, and serve it as a new version")
    adding.add_argument("folder", type=Path, metavar="FOLDER")
    command("list", _list_adapters, "show each with its version and its replicas")
    for each in (
        adding,
        command("rollback", _roll_back, "serve its previous version, and drop this one"),
        command("remove", _remove_adapter, "stop serving it, and drop all its versions"),
    ):
        each.add_argument("-m", "--model", help="the model that it adapts, if several could be")
    _run(parser, argv)


def aliases(argv: Sequence[str]) -> None:
    parser, command = _parser("aliases", "Manage the further names of models and adapters.")
    add = command(
        "set", _set_alias, "point a name at one target, or split it among several"
    ).add_argument
    add("targets", nargs="+", metavar="TARGET[=WEIGHT]")
    add(
        "--fallback",
        action="append",
        default=[],
        metavar="TARGET",
        help="answers if a target fails before its first token; repeatable",
    )
    command("list", lambda args: _show_aliases(*ask(args, "GET", "aliases")["data"]), "show them")
    command("remove", lambda args: ask(args, "DELETE", "aliases", args.name), "remove one")
    _run(parser, argv)


def _parser(
    noun: str, description: str
) -> tuple[argparse.ArgumentParser, Callable[[str, _Action, str], argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(
        f"llm-gateway {noun}", description=description, allow_abbrev=False
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(verb: str, action: _Action, about: str) -> argparse.ArgumentParser:
        added = commands.add_parser(verb, help=about, description=about, allow_abbrev=False)
        added.set_defaults(action=action)
        add_gateway_flags(added.add_argument, USUAL_GATEWAY)
        if verb != "list":
            added.add_argument("name", metavar="NAME")
        return added

    return parser, command


def _run(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    args = parser.parse_args(argv)
    try:
        args.action(args)
    except TritonVLLMError as error:
        sys.exit(f"llm-gateway: {error.message}")
    except OSError as error:
        sys.exit(f"llm-gateway: {error}")


def _add_adapter(args: argparse.Namespace) -> None:
    folder: Path = args.folder.expanduser()
    if not (folder / ADAPTER_CONFIG).is_file():
        raise TritonVLLMError(
            f"{folder} has no {ADAPTER_CONFIG}; give the folder that PEFT saved to"
        )
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise TritonVLLMError(
            f"{folder} has no {ADAPTER_WEIGHTS}; save it so, as other formats can hold code"
        )
    with ExitStack() as stack:
        there = (name for name in ADAPTER_FILES if (folder / name).is_file())
        files = [
            ("file", (name, stack.enter_context((folder / name).open("rb")))) for name in there
        ]
        _show_adapters(ask(args, "POST", "adapters", args.name, params=_model(args), files=files))


def _list_adapters(args: argparse.Namespace) -> None:
    _show_adapters(*ask(args, "GET", "adapters")["data"])


def _roll_back(args: argparse.Namespace) -> None:
    _show_adapters(ask(args, "POST", "adapters", args.name, "rollback", params=_model(args)))


def _remove_adapter(args: argparse.Namespace) -> None:
    ask(args, "DELETE", "adapters", args.name, params=_model(args))


def _model(args: argparse.Namespace) -> dict[str, str]:
    return {"model": args.model} if args.model else {}


def _show_adapters(*shown: Any) -> None:
    def cells(each: Any) -> list[object]:
        added = time.strftime("%Y-%m-%d", time.gmtime(each["added_at"]))
        states = ", ".join(
            f"{n} {state}" for state, n in Counter(each["replicas"].values()).items()
        )
        kept = ",".join(map(str, each["kept_versions"]))
        return [each["name"], each["model"], each["version"], kept, added, each["added_by"], states]

    print_table("NAME MODEL VERSION KEPT ADDED BY REPLICAS", map(cells, shown))


def _set_alias(args: argparse.Namespace) -> None:
    pairs: list[Any] = [each.rsplit("=", 1) if "=" in each else [each, 1] for each in args.targets]
    if len(targets := dict(pairs)) < len(pairs):
        raise TritonVLLMError("a target is named twice")
    body = {"targets": targets, "fallbacks": args.fallback}
    _show_aliases(ask(args, "POST", "aliases", args.name, json=body))


def _show_aliases(*shown: Any) -> None:
    def cells(each: Any) -> list[object]:
        total = sum(each["targets"].values())
        shares = (f"{name} {100 * weight / total:.3g}%" for name, weight in each["targets"].items())
        rest = (", ".join(each[part]) or "-" for part in ("fallbacks", "missing"))
        return [each["name"], ", ".join(shares), *rest]

    print_table("NAME TARGETS FALLBACKS MISSING", map(cells, shown))

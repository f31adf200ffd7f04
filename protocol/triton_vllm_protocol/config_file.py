"""`--config`: a command's flags, from a TOML file whose keys are their names.

A flag that takes NAME=VALUE may also be a table. Relative paths start from the file's folder.
"""

import argparse
import json
import os
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, NoReturn

from triton_vllm_protocol.values import brief, suggest

_MAX_BYTES: Final = 1 << 20
_PATHS: Final = ("FILE", "FOLDER", "PATH", "DIR_OR_URL", "FILE_OR_URL")  # as metavars
PATH_SETTINGS: Final = ("model", "tokenizer", "template", "path", "dir")
"""How the keys of `model.json` end that may name a file."""
_HEADER: Final = re.compile(r"\s*\[+([^\]\[=]+)\]+\s*(#.*)?")


@dataclass
class ConfigFile:
    parser: argparse.ArgumentParser
    path: Path
    text: str
    values: dict[str, Any]

    def flags(
        self, values: Any, argv: Sequence[str], table: str = "", shown_as: str = ""
    ) -> list[str]:
        """Without those that `argv` has, which replace the file's."""
        if not isinstance(values, dict):
            self.refuse("", table, f"{table} must be a table")
        actions = {
            flag[2:]: action
            for action in self.parser._actions
            for flag in action.option_strings
            if flag[:2] == "--" and action.dest not in ("help", "version", "config")
        }
        given = {word.partition("=")[0] if word[:2] == "--" else word[:2] for word in argv}
        words: list[str] = []
        for key, value in values.items():
            if (action := actions.get(name := key.replace("_", "-"))) is None:
                self.refuse(table, key, f"there is no setting {brief(key)}{suggest(key, actions)}")
            try:
                own = list(self._words(f"--{name}", action, value))
            except (argparse.ArgumentTypeError, ValueError, TypeError) as error:
                self.refuse(table, shown_as or key, f"{shown_as or key}: {error}")
            words += own if given.isdisjoint(action.option_strings) else ()
        return words

    def refuse(self, table: str, key: str, fault: str) -> NoReturn:
        line = next((f", line {each}" for each in self._lines_of(table, key)), "")
        self.parser.error(f"{self.path}{line}: {fault}")

    def _words(self, flag: str, action: argparse.Action, value: Any) -> Iterator[str]:
        if action.nargs == 0:
            if not isinstance(value, bool):
                raise ValueError(f"it must be true or false, not {brief(value)}")
            yield from [flag] * value
            return
        if isinstance(value, bool) or (isinstance(value, list | dict) and action.default != []):
            raise ValueError(f"it takes one {action.metavar or 'value'}, not {brief(value)}")
        takes_pairs = "=" in str(action.metavar)
        if isinstance(value, dict):
            if not takes_pairs:
                raise ValueError("it takes a list, not a table")
            value = _pairs(value, ":" in str(action.metavar))
        for text in map(str, value if isinstance(value, list) else [value]):
            text = self._placed(text, str(action.metavar))
            if callable(action.type):
                action.type(text)
            if action.choices and text not in action.choices:
                raise ValueError(f"it must be {' or '.join(action.choices)}, not {brief(text)}")
            yield f"{flag}={text}"

    def _placed(self, text: str, metavar: str) -> str:
        if metavar in _PATHS:
            return (
                text
                if "://" in text or not text
                else str(self.path.parent / os.path.expanduser(text))
            )
        name, equals, last = text.rpartition("=")
        may_be_path = metavar.endswith(("PATH", "FOLDER", "TEMPLATE")) or name.endswith(
            PATH_SETTINGS
        )
        is_there = may_be_path and last and os.path.exists(self.path.parent / last)
        return f"{name}{equals}{self.path.parent.absolute() / last}" if is_there else text

    def _lines_of(self, table: str, key: str) -> Iterator[int]:
        """tomllib keeps no positions."""
        wanted, within = [part for part in (table, key) if part], list[str]()
        for number, line in enumerate(self.text.split("\n"), 1):
            if header := _HEADER.fullmatch(line):
                named = within = _dotted(header[1])
            else:
                named = within + _dotted(line.partition("=")[0]) if "=" in line else []
            if named[: len(wanted)] == wanted:
                yield number


def read_config_file(parser: argparse.ArgumentParser, argv: Sequence[str]) -> ConfigFile | None:
    """The file that `argv` names, if any."""
    scout = argparse.ArgumentParser(parser.prog, add_help=False, allow_abbrev=False)
    scout.add_argument("--config")
    if (name := scout.parse_known_args(argv)[0].config) is None:
        return None
    try:
        with (path := Path(name).expanduser()).open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_BYTES + 1)
        if len(text) > _MAX_BYTES:
            parser.error(f"{name} is larger than {_MAX_BYTES >> 20} MiB")
        return ConfigFile(parser, path, text, tomllib.loads(text))
    except UnicodeError:
        parser.error(f"{name} is not UTF-8, as TOML must be; save it as that")
    except (OSError, ValueError, RecursionError) as error:
        parser.error(f"cannot read {name}: {getattr(error, 'strerror', error)}")


def _pairs(table: dict[str, Any], may_name_models: bool) -> list[str]:
    """A table within the table is one model's, unless its name has a colon."""
    pairs: list[str] = []
    for name, value in table.items():
        if may_name_models and isinstance(value, dict) and ":" not in name:
            pairs += (f"{name}:{pair}" for pair in _pairs(value, False))
        else:
            pairs.append(f"{name}={value if isinstance(value, str) else json.dumps(value)}")
    return pairs


def _dotted(text: str) -> list[str]:
    return [part.strip().strip("\"'") for part in text.split(".")]

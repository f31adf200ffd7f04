"""What the three commands share in reading their flags."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.values import Reader, integer, number

_T = TypeVar("_T")


def flag_type(read: Reader[_T]) -> Callable[[str], _T]:
    def convert(text: str) -> _T:
        try:
            return read("it", text)
        except InvalidArgumentError as error:
            raise argparse.ArgumentTypeError(error.message) from None

    return convert


def whole(low: int, high: int) -> Callable[[str], int]:
    return flag_type(integer(low, high))


def real(low: float, high: float, *, above_low: bool = False) -> Callable[[str], float]:
    return flag_type(number(low, high, above_low=above_low))


def from_flags(kind: type[_T], flags: argparse.Namespace, **derived: Any) -> _T:
    """A dataclass, whose other fields take the flags of their names."""
    named = {name: each for name, each in vars(flags).items() if name in kind.__annotations__}
    return kind(**named | derived)


def port_or_off(text: str) -> int | None:
    return None if text == "off" else whole(0, 65535)(text)


class ShowVersion(argparse.Action):
    """argparse's own needs the version at once, and finding it would slow every start."""

    def __init__(self, option_strings: Sequence[str], dest: str) -> None:
        super().__init__(
            option_strings, dest, 0, default=argparse.SUPPRESS, help="show the version"
        )

    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:
        from importlib.metadata import version

        print(version("triton-vllm"))
        parser.exit()

"""Decorators for compiled code, and the cache that keeps it from start to start."""

import fcntl
import functools
import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final, Self

import numba
from numba import types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from triton_vllm_server.config.kernel_cache import kernel_folder
from triton_vllm_server.engine.cpu.kernels import processor

_OPTIONS: Final = {"error_model": "numpy", "_nrt": False}
_kernels: list["Kernel"] = []


def inline(function: Callable[..., Any]) -> Any:
    """For a function that only compiled code calls."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """For a function that emits LLVM's instructions. It gets a builder before its arguments."""

    def define(emit: Callable[..., Any]) -> Any:
        def generic(_: Any, given: Any, keywords: Any) -> Any:
            return result(*parameters) if len(given) == len(parameters) else None

        def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
            value = emit(builder, *values)
            return context.get_dummy_value() if result is types.void else value

        declare(emit, generic)
        lower_builtin(emit, *parameters)(lower)
        return emit

    return define


def declare(function: Any, generic: Callable[..., Any]) -> None:
    template = type("Template", (AbstractTemplate,), {"key": function, "generic": generic})
    infer_global(function, types.Function(template))


class Kernel:
    """A function of integers that is called by its address, and compiled at first need."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        _kernels.append(self)

    @functools.cached_property
    def compiled(self) -> Any:
        signature = types.void(*[types.int64] * self._function.__code__.co_argcount)
        usual = numba.config.CACHE_LOCATOR_CLASSES
        with (kernel_folder() / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            numba.config.CACHE_LOCATOR_CLASSES = f"{__name__}.{Locator.__name__}"
            try:
                return numba.cfunc(signature, cache=True, **_OPTIONS)(self._function)
            finally:
                numba.config.CACHE_LOCATOR_CLASSES = usual

    @property
    def address(self) -> int:
        return int(self.compiled.address)


class Locator:
    """Numba's own go by one file's path and time. Ours differ at each start, and call others."""

    @classmethod
    def from_function(cls, function: Any, file: str) -> Self:
        return cls()

    def ensure_cache_path(self) -> None:
        kernel_folder().mkdir(parents=True, exist_ok=True)

    def get_cache_path(self) -> str:
        return str(kernel_folder())

    def get_source_stamp(self) -> str:
        return kernel_folder().name

    def get_disambiguator(self) -> str:
        return "amx" * processor.HAS_AMX  # which a processor may have, and be refused


def load_all() -> None:
    if not processor.IS_SUPPORTED:
        return
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")
    for kernel in _kernels:
        _ = kernel.compiled

"""Finds a model's operations by running its own code on values that only record what is done."""

import functools
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Final

import torch

from triton_vllm_server.engine.cpu.kernels.elementwise import elementwise
from triton_vllm_server.engine.cpu.kernels.memory import Record

ROWS: Final = 3
_OVERFLOWING: Final = 60_000  # a clamp beyond it is for float16, and our values are float32
Build = Callable[..., Sequence[Record]]
"""Takes the plan, the rows of the output, and those of each input, once the weights are there."""


class NotPlanned(Exception):
    """The model does something for which we have no kernel."""


@dataclass(eq=False)
class Node:
    width: int
    inputs: Sequence["Value"] = ()
    build: Build | None = None  # None for a program's input
    made_by: Any = None  # for a later operation that can take this one's place


class Value:
    """In place of a tensor with a row for each token: some columns of a node's output."""

    def __init__(self, trace: "Trace", node: Node, start: int, shape: Sequence[int]) -> None:
        if shape[0] != ROWS:
            raise NotPlanned("a reshaping across tokens")
        self.trace, self.node, self.start = trace, node, start
        self.shape, self.ndim, self.width = torch.Size(shape), len(shape), math.prod(shape[1:])
        self.dtype, self.device = trace.dtype, torch.device("cpu")

    def size(self, *dimension: int) -> Any:
        return torch.empty(self.shape).size(*dimension)

    def dim(self) -> int:
        return self.ndim

    def to(self, *_: Any, **__: Any) -> "Value":
        return self  # every value is float32

    contiguous = to

    def isinf(self) -> Any:
        return torch.tensor(False)  # models ask so as to mend float16's overflows

    isnan = isinf

    def __getattr__(self, name: str) -> Any:
        if name in ("view", "reshape", "flatten", "unflatten"):
            return functools.partial(self._reshaped, name)
        if name in ("split", "chunk"):
            return functools.partial(self._parts, name)
        raise NotPlanned(name)

    def __add__(self, other: Any) -> "Value":
        if not isinstance(other, Value) or other.shape != self.shape:
            raise NotPlanned("the sum with a constant")
        return self.then(lambda _, out, x, y: [elementwise(x, out, plus=y)], other)

    def __mul__(self, other: Any) -> "Value":
        if isinstance(other, Value) and other.shape == self.shape:
            return self.then(lambda _, out, x, y: [elementwise(x, out, times=y)], other)
        if isinstance(other, Value) or torch.as_tensor(other).numel() != 1:
            raise NotPlanned("the product with a tensor")
        return self.then(lambda _, out, x: [elementwise(x, out, scale=float(other))])

    __radd__, __rmul__ = __add__, __mul__

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), named: Any = None) -> Any:
        if function is torch.clamp and min(-named["min"], named["max"]) > _OVERFLOWING:
            return args[0]
        if function is torch.cat and len(args[0]) == 1:
            return args[0][0]
        raise NotPlanned(getattr(function, "__name__", function))

    def then(self, build: Build, *others: "Value", width: int | None = None) -> "Value":
        """A new value, by default of this one's shape."""
        shape = self.shape if width is None else (ROWS, width)
        return self.trace.add(shape, build, self, *others)

    def made_by(self) -> Any:
        return self.node.made_by if self.width == self.node.width else None

    def _reshaped(self, name: str, *args: Any) -> "Value":
        shape = getattr(torch.empty(self.shape), name)(*args).shape
        return Value(self.trace, self.node, self.start, shape)

    def _parts(self, name: str, *args: Any, **kwargs: Any) -> list["Value"]:
        parts = getattr(torch.empty(self.shape), name)(*args, **kwargs)
        if self.ndim != 2:
            raise NotPlanned(f"a {name} within heads")
        return [
            Value(self.trace, self.node, self.start + p.storage_offset(), p.shape) for p in parts
        ]


class Trace:
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.nodes: list[Node] = []
        self.layers: list[Any] = []
        self.result: Any = None

    def add(self, shape: Sequence[int], build: Build | None, *inputs: Value) -> Value:
        self.nodes.append(node := Node(math.prod(shape[1:]), inputs, build))
        return Value(self, node, 0, shape)

    def needed(self) -> list[Node]:
        """For the result, or for what nodes without an output leave in the KV cache."""
        wanted = {self.result.node} if self.result else set()
        for node in reversed(self.nodes):
            if node in wanted or not node.width:
                wanted.update([node, *(each.node for each in node.inputs)])
        return [node for node in self.nodes if node in wanted]

    def run(self, model: Any, recorder_of: Callable[[Any], Any], work: Callable[[], Any]) -> None:
        """A layer that has a recorder calls it, with this trace and itself before its arguments."""
        try:
            with self._recording(model, recorder_of), torch.no_grad():
                self.result = work()
        except Exception as error:  # a model may do anything with what it takes for a tensor
            selves = (
                frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)
            )
            layers = [each for each in selves if isinstance(each, torch.nn.Module)] or [model]
            raise NotPlanned(f"{type(layers[-1]).__name__} needs {error}") from error
        if not isinstance(self.result, Value):
            raise NotPlanned(f"{type(model).__name__} has several outputs")

    @contextmanager
    def _recording(self, model: Any, recorder_of: Callable[[Any], Any]) -> Iterator[None]:
        def record(recorder: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
            trace.layers.append(self)
            return recorder(trace, self, *args, **kwargs)

        trace = self
        recorded = {layer: found for layer in model.modules() if (found := recorder_of(layer))}
        for layer, recorder in recorded.items():
            layer.forward = functools.partial(record, recorder, layer)
        try:
            yield
        finally:
            for layer in recorded:
                del layer.forward

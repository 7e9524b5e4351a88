"""The part of a trace that needs torch's Python calls: numbers that meet tensors, and values read on the host."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from .nodes import Info
from .numbers import Number, NumberUse
from .tracer import Tracer

_ARITHMETIC = {
    form.format(name)
    for name in ("add", "sub", "mul", "div", "truediv")
    for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
}
_READS = {
    "item",
    "tolist",
    "numpy",
    "data_ptr",
    "__array__",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "__repr__",
}
_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_MOST_NUMBERS = 1 << 20


class PythonCalls(TorchFunctionMode):
    def __init__(self, tracer: Tracer, use: NumberUse, place: int, device: torch.device) -> None:
        """The numbers become the graph's input at `place`."""
        super().__init__()
        self._tracer, self._use = tracer, use
        self._vector = tracer.fake(torch.empty(_MOST_NUMBERS, dtype=torch.float32, device="meta"), device)
        self._node = tracer.add_input(self._vector, place)

    def finish(self) -> None:
        self._node.meta["info"] = Info((len(self._use.inputs),), torch.float32)
        if not self._use.inputs:
            self._tracer.graph.erase_node(self._node)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _READS and not self._tracer.value(args[0]).memory.is_known:
            raise RuntimeError(f"graph break: {name.strip('_')}() reads a tensor's value, which is data-dependent")
        if name in _ARITHMETIC and len(args) == 2 and not kwargs:
            args = (self._as_input(*args), self._as_input(*args[::-1]))
        if name != "__get__" and _has_numbers([args, list(kwargs.values())]):
            args, kwargs = fx.node.map_aggregate((args, kwargs), lambda x: x.pinned() if type(x) is Number else x)
        return func(*args, **kwargs)

    def _as_input(self, number: Any, other: Any) -> Any:
        """A float32 scalar tensor does what the number would, unless it changes the result's type or precision."""
        if type(number) is not Number or not isinstance(other, Tensor):
            return number
        if other.dtype not in _TYPES or other.device != self._vector.device or not other.dim():
            return number
        self._use.inputs.append(number.expression)
        return self._vector[len(self._use.inputs) - 1]


def _has_numbers(value: Any) -> bool:
    return any(map(_has_numbers, value)) if type(value) in (list, tuple) else type(value) is Number

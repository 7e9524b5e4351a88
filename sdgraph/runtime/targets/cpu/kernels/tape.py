"""The CPU's counterpart of a device graph, for graphs so small that Python takes longer than the arithmetic.

One run is recorded, and all of its tensors are kept. A replay repeats only the calls that compute
something, on those same addresses: no allocation, no views, and no shape arithmetic.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode

from sdgraph.runtime.graph.nodes import info
from sdgraph.runtime.weights.ledger import Ledger

from . import operators

_LARGEST_BYTES = 48 << 20  # past the processor's cache, reusing memory matters more than Python does

Step = Callable[[], Any]


def suits(graph: fx.Graph, ledger: Ledger) -> bool:
    """A tape keeps all of its activations between calls, which a memory limit doesn't allow."""
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    reads_values = any(
        node.target in (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default) for node in nodes
    )
    size = sum(info(node).nbytes for node in nodes if "info" in node.meta)
    return not reads_values and size <= _LARGEST_BYTES and not ledger.is_capped


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _repeat(operator: Any, args: Any, kwargs: Any, results: list[Tensor]) -> None:
    for kept, fresh in zip(results, _tensors(operator(*args, **kwargs)), strict=True):
        kept.copy_(fresh)


def _call(operator: Any, args: Any, kwargs: Any) -> None:
    operator(*args, **kwargs)


class _Recorder(TorchDispatchMode):
    """Sees ATen operators as a dispatch mode, and C calls by standing in for the kernel library."""

    def __init__(self, kernels: Any) -> None:
        super().__init__()
        self._kernels = kernels
        self.panel, self.prefer_huge_pages = kernels.panel, kernels.prefer_huge_pages
        self.steps: list[Step] = []
        self.kept: list[Tensor] = []
        self.threads = ctypes.c_int64()

    def __getattr__(self, name: str) -> Any:
        kernel = getattr(self._kernels, name)

        def record(*arguments: Any) -> int:
            kept = [self.threads if isinstance(one, operators.Threads) else one for one in arguments]
            self.steps.append(functools.partial(kernel, *kept))
            return int(kernel(*arguments))

        return record

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        results, read = _tensors(result), {t.untyped_storage().data_ptr() for t in _tensors([args, [*kwargs.values()]])}
        is_view = all(tensor.untyped_storage().data_ptr() in read for tensor in results)
        self.kept += results
        if func._schema.is_mutable:
            self.steps.append(functools.partial(_call, func, args, kwargs))
        elif not is_view and func is not torch.ops.aten.empty.memory_format:
            self.steps.append(functools.partial(_repeat, func, args, kwargs, results))
        return result


class Tape:
    """Stands in for a lowered stage's main graph. The constants must keep their addresses."""

    def __init__(
        self, main: Callable[..., Any], constants: Sequence[Tensor], example: Sequence[Tensor], held: int
    ) -> None:
        self._skipped, self._held = len(constants), held
        self._inputs = [tensor.clone() for tensor in example]
        self._copied: list[Tensor] = []
        outer = operators.stand_in.set(recorder := _Recorder(operators.in_use()))
        try:
            with recorder:
                self._outputs = main(*constants, *self._inputs)
        finally:
            operators.stand_in.reset(outer)
        self._steps, self._kept, self._threads = recorder.steps, recorder.kept, recorder.threads

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        arguments = tensors[self._skipped :]
        copied, self._copied = self._copied, []  # after Ctrl-C in this loop, everything is copied again
        for position, (buffer, tensor) in enumerate(zip(self._inputs, arguments, strict=True)):
            if position >= len(copied) or tensor is not copied[position]:
                buffer.copy_(tensor)
        self._copied = list(arguments[: self._held])
        self._threads.value = torch.get_num_threads()
        for step in self._steps:
            if step():
                raise MemoryError(operators.NO_MEMORY)
        return [output.clone() for output in self._outputs]

"""The `fx` backend of the CPU. It adds two ways to run a graph that calls the C kernels.

A small graph is replayed from a tape, which saves Python's overhead. A large one reuses its activations' memory.
"""

import ctypes
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from sdgraph.runtime.backends.fx import FxBackend
from sdgraph.runtime.passes.nodes import aten, find, info
from sdgraph.runtime.program import BoundGraph, GraphProgram, InputBuffers, Program
from sdgraph.runtime.signature import Tensors
from sdgraph.runtime.specialization import Specialization
from sdgraph.runtime.trace.tracer import tensors_in

from .kernels import operators

_READS_OF_VALUES = (aten.item.default, aten._local_scalar_dense.default)
_NOT_RECORDED = ("words", "packed_token_floats", "format_number", "prefer_huge_pages")  # they compute no tensor
_LARGEST_TAPE_BYTES = 48 << 20  # past the processor's cache, reusing memory matters more than Python's overhead does


class CpuBackend(FxBackend):
    def build(self, specialization: Specialization, example: Tensors) -> Program:
        bound = specialization.lower(example, self._device.passes("interpreted"), copies_weights=False)
        return CpuProgram(bound, specialization, example)


class CpuProgram(GraphProgram):
    def __init__(self, bound: BoundGraph, specialization: Specialization, example: Tensors) -> None:
        super().__init__(bound)
        self._specialization, budget = specialization, specialization.module.store.budget
        if not operators.are_called_by(bound.main.graph):
            return
        self.facts["kernels"] = operators.in_use().name  # each variant rounds in its own way, and so has its own check
        self.fingerprint = f"{self.fingerprint} {self.facts['kernels']}"
        # A tape keeps all of its activations between calls, which a memory limit doesn't allow.
        registry = specialization.module.options.registry
        if (
            budget.is_capped
            or specialization.weights_are_inputs
            or not _fits_a_tape(bound, registry.block_count if registry else 1)
        ):
            self.main = Recycler(self.main, budget.may_keep_idle)
        else:
            self.main = Tape(self.main, bound.constants, bound.arguments(example), bound.invariant_count)
            self.fingerprint, self.facts["taped"] = f"{self.fingerprint} taped", True

    def __call__(self, inputs: Tensors) -> Tensors:
        outputs = super().__call__(inputs)
        if self.bound.graph.arithmetic and not all(map(_is_finite, outputs)):
            return self._specialization(inputs)  # integer products turn infinity into NaN, and spread it further
        return outputs


def _is_finite(tensor: Tensor) -> bool:
    """This reads the tensor once, and is several times faster than `isfinite().all()`."""
    if not tensor.is_floating_point() or tensor.element_size() == 1 or not tensor.numel():
        return bool(tensor.isfinite().all())
    return all(map(math.isfinite, tensor.aminmax()))


class _IdleBlocks:
    blocks: list[np.ndarray] = []


class Recycler:
    """Runs a graph with the memory of its large activations reused, within a call and between calls.

    malloc returns every large block to the system, and faulting a new one in can take longer than the convolution
    that fills it.
    """

    # All graphs share one set of idle blocks, under the CPU device's lock. It is freed with the last graph.
    _shared: weakref.WeakValueDictionary[None, _IdleBlocks] = weakref.WeakValueDictionary()

    def __init__(self, main: Callable[..., Tensors], may_keep: Callable[[int], bool]) -> None:
        self._main, self._may_keep, self._idle = main, may_keep, self._shared.setdefault(None, _IdleBlocks())

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        blocks, self._idle.blocks = list(self._idle.blocks), []
        allowed, outer = sum(block.nbytes for block in blocks), operators.idle_blocks.set(blocks)
        try:
            # Only a borrowed block can't be resized. An output must not hold one, which may be far larger than it is.
            outputs = [out if out.untyped_storage().resizable() else out.clone() for out in self._main(*tensors)]
        finally:
            operators.idle_blocks.reset(outer)
        if (nbytes := sum(block.nbytes for block in blocks)) <= allowed or self._may_keep(nbytes):
            self._idle.blocks = blocks
        return outputs


class Tape:
    """The CPU's counterpart of a CUDA graph, for graphs so small that Python takes longer than the arithmetic.

    One run is recorded, and all of its tensors are kept. A replay repeats only the calls that compute something, on
    those same addresses. It allocates nothing and makes no views. The constants must keep their addresses.
    """

    def __init__(self, main: Callable[..., Any], constants: Tensors, example: Tensors, invariant_count: int) -> None:
        self._constant_count, self._inputs = len(constants), InputBuffers(example, invariant_count)
        outer = operators.stand_in.set(recorder := _TapeRecorder(operators.in_use()))
        try:
            with recorder:
                self._outputs = main(*constants, *self._inputs.buffers)
        finally:
            operators.stand_in.reset(outer)
        self._steps, self._kept, self._threads = recorder.steps, recorder.kept, recorder.threads

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        self._inputs.load(tensors[self._constant_count :])
        self._threads.value = torch.get_num_threads()
        for step in self._steps:
            if step():
                raise MemoryError(operators.NO_MEMORY)
        return [output.clone() for output in self._outputs]


class _TapeRecorder(TorchDispatchMode):
    """Sees ATen operators as a dispatch mode, and C calls by standing in for the kernel library."""

    def __init__(self, kernels: Any) -> None:
        super().__init__()
        self._kernels = kernels
        self.steps: list[Callable[[], Any]] = []  # each returns a true value if it ran out of memory
        self.kept: list[Tensor] = []
        self.threads = ctypes.c_int64()

    def __getattr__(self, name: str) -> Any:
        kernel = getattr(self._kernels, name)
        if not callable(kernel) or name.endswith(_NOT_RECORDED):
            return kernel

        def record(*arguments: Any) -> int:
            kept = [self.threads if isinstance(one, operators.Threads) else one for one in arguments]
            self.steps.append(functools.partial(kernel, *kept))
            return int(kernel(*arguments))

        return record

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        results, given = tensors_in(result), tensors_in([args, [*kwargs.values()]])
        read = {tensor.untyped_storage().data_ptr() for tensor in given}
        is_view = all(tensor.untyped_storage().data_ptr() in read for tensor in results)
        self.kept += results
        if func._schema.is_mutable:
            self.steps.append(functools.partial(_repeat, func, args, kwargs, []))
        elif not is_view and func is not aten.empty.memory_format:
            self.steps.append(functools.partial(_repeat, func, args, kwargs, results))
        return result


def _repeat(operator: Any, args: Any, kwargs: Any, results: list[Tensor]) -> None:
    fresh = operator(*args, **kwargs)
    for kept, new in zip(results, [fresh] if isinstance(fresh, Tensor) else tensors_in(fresh), strict=False):
        kept.copy_(new)


def _fits_a_tape(bound: BoundGraph, tapes: int) -> bool:
    graph, has_addresses = bound.main.graph, not any(constant.is_mkldnn for constant in bound.constants)
    size = sum(info(node).nbytes for node in graph.nodes if node.op == "call_function" and "info" in node.meta)
    return has_addresses and size * tapes <= _LARGEST_TAPE_BYTES and not find(graph, *_READS_OF_VALUES)

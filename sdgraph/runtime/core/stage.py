"""A source at one input signature: a pure function from flat tensors to flat tensors."""

from __future__ import annotations

import functools
import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from sdgraph.host.disk_cache import DiskCache, digest
from sdgraph.runtime.graph import structure, tracing
from sdgraph.runtime.graph.plan import Pass
from sdgraph.runtime.graph.structure import Tensors

from . import verify
from .lowering import Lowered
from .source import Source

_thread = threading.local()


def inside_stage() -> bool:
    """Whether this thread is running a stage's own code. A stage called from there runs inline."""
    return getattr(_thread, "depth", 0) > 0


@contextmanager
def running_inline() -> Iterator[None]:
    _thread.depth = getattr(_thread, "depth", 0) + 1
    try:
        yield
    finally:
        _thread.depth -= 1


class Stage:
    def __init__(self, source: Source, arguments: structure.Outline, held: int, signature: str, cache: DiskCache):
        self.source, self.device, self.cache = source, source.device, cache
        self.held = held  # leading input tensors that stay the same over many calls
        self.result: structure.Outline | None = None
        self._arguments, self._signature = arguments, signature
        self._trace: tracing.Trace | None = None
        self.origin = "not traced"
        self.lowered: Lowered | None = None  # what the backend at work made of it, until that is checked

    def __call__(self, inputs: Tensors) -> list[Tensor]:
        """Run the untouched module or function."""
        return self._flattened(self.call_plain(inputs))

    def call_where_weights_are(self, inputs: Tensors) -> list[Tensor]:
        if not self.device.weights_on_host:
            return self(inputs)
        with self.source.on_host():
            return self._call_on_host(inputs)

    def call_plain(self, inputs: Tensors, on_host: bool = False) -> Any:
        args, kwargs = structure.rebuild(self._arguments, iter(inputs))
        with running_inline(), nullcontext() if on_host else self.device.own_kernels():
            return self.source.target(*args, **kwargs)

    def _call_on_host(self, inputs: Tensors) -> list[Tensor]:
        return self._flattened(self.call_plain(inputs, on_host=True))

    def _flattened(self, result: Any) -> list[Tensor]:
        outputs: list[Tensor] = []
        self.result = structure.flatten(result, outputs)
        return outputs

    def perturbed(self, inputs: Tensors) -> list[Tensor]:
        # On a lazy device the perturbation would join the stage's graph, and be compiled with it.
        return [verify.perturbed(tensor.cpu() if self.device.weights_on_host else tensor) for tensor in inputs]

    def probes(self, inputs: Tensors) -> list[Tensors]:
        """The source's own inputs for a check, placed as these are; none if it has none."""
        if self.source.probes is None:
            return []
        args, _ = structure.rebuild(self._arguments, iter(inputs))
        found: list[Tensors] = []
        for probe in self.source.probes(*args):
            tensors: list[Tensor] = []
            structure.flatten(probe, tensors)
            pairs = zip(tensors, inputs, strict=True)
            found.append([tensor if given.is_cpu else self.device.upload(tensor) for tensor, given in pairs])
        return found

    def unflatten(self, outputs: Tensors) -> Any:
        assert self.result is not None
        return structure.rebuild(self.result, iter(outputs))

    @functools.cached_property
    def identity(self) -> str | None:
        """A key that stands for the graph without tracing it. Only stock library code has one."""
        reach = self.source.watch.scan
        sources = reach.stock_sources()
        if sources is None or any(module.training for module in reach.modules):
            return None
        return digest(reach.description, sources, self._signature, self.device.description)

    def lower(self, example: Tensors, passes: Sequence[Pass] = ()) -> Lowered:
        """The stage as a graph of ATen operators with its weights as inputs."""
        self.lowered = Lowered(self.trace(example), self.source, self.held, passes)
        return self.lowered

    def trace(self, example: Tensors) -> tracing.Trace:
        """Return the stage's graph, from the disk cache if it is there."""
        if self._trace is None:
            self._trace = self._load_trace() or self._make_trace(example)
            self.result = self._trace.result
        return self._trace

    def _load_trace(self) -> tracing.Trace | None:
        self.origin = "cache"
        return self.cache.read_json("graph", self.identity, tracing.Trace.from_json) if self.identity else None

    def _make_trace(self, example: Tensors) -> tracing.Trace:
        self.origin = "traced"
        source, modules = self.source, self.source.watch.scan.modules
        if self.device.traces_on_host:
            weights = source.traced_weights() if self.device.weights_on_host else source.blank_weights()
            with source.using(weights), _autocast_on_host(self.device.home.type):
                trace = tracing.trace(self._call_on_host, [tensor.cpu() for tensor in example], modules, weights)
        else:
            trace = tracing.trace(self, example, modules, source.weights)
        assert self.result is not None
        trace.result = self.result
        if self.identity and (data := trace.to_json()) is not None:
            label = f"{self.source.name} {describe_shapes(example)} on {self.device.name}"
            with suppress(AttributeError, KeyError):  # the result's class can't be found by its name
                # Run what a later process will load, so that the verdict reached here holds for it.
                trace = tracing.Trace.from_json(json.loads(json.dumps(data)))
                self.cache.write_json("graph", self.identity, data, label)
        return trace


def _autocast_on_host(device_type: str) -> AbstractContextManager[Any]:
    """A trace records each result's type, which autocast changes."""
    if not torch.is_autocast_enabled(device_type):
        return nullcontext()
    return torch.autocast("cpu", torch.get_autocast_dtype(device_type))


def describe_shapes(tensors: Tensors) -> str:
    return ", ".join("x".join(map(str, tensor.shape)) or "scalar" for tensor in tensors)

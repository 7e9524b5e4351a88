"""A source at one input signature: a pure function from flat tensors to flat tensors."""

from __future__ import annotations

import functools
import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

from torch import Tensor

from . import structure, tracing
from .disk_cache import DiskCache, digest
from .source import Source

if TYPE_CHECKING:
    from .lowering import Lowered

Tensors = Sequence[Tensor]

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

    def __call__(self, inputs: Tensors) -> list[Tensor]:
        """Run the untouched module or function."""
        outputs: list[Tensor] = []
        self.result = structure.flatten(self.call_plain(inputs), outputs)
        return outputs

    def call_plain(self, inputs: Tensors) -> Any:
        args, kwargs = structure.rebuild(self._arguments, iter(inputs))
        with running_inline():
            return self.source.target(*args, **kwargs)

    def unflatten(self, outputs: Tensors) -> Any:
        assert self.result is not None
        return structure.rebuild(self.result, iter(outputs))

    @functools.cached_property
    def identity(self) -> str | None:
        """A key that stands for the graph without tracing it. Only stock library code has one."""
        reach = self.source.watch.reach
        sources = reach.stock_sources()
        if sources is None or any(module.training for module in reach.modules):
            return None
        return digest(reach.description, sources, self._signature, self.device.description)

    def lower(self, example: Tensors) -> Lowered:
        """The stage as a graph of ATen operators with its weights as inputs. This is for plug-in backends."""
        from .lowering import Lowered

        return Lowered(self, example, ())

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
        on_host = self.device.traces_on_host
        with self.source.on_host() if on_host else nullcontext():
            inputs = [tensor.cpu() for tensor in example] if on_host else example
            trace = tracing.trace(self, inputs, self.source.watch.reach.modules, self.source.traced_weights())
        assert self.result is not None
        trace.result = self.result
        if self.identity and (data := trace.to_json()) is not None:
            label = f"{self.source.name} {describe_shapes(example)} on {self.device.name}"
            with suppress(AttributeError, KeyError):  # the result's class can't be found by its name
                # Run what a later process will load, so that the verdict reached here holds for it.
                trace = tracing.Trace.from_json(json.loads(json.dumps(data)))
                self.cache.write_json("graph", self.identity, data, label)
        return trace


def describe_shapes(tensors: Tensors) -> str:
    return ", ".join("x".join(map(str, tensor.shape)) or "scalar" for tensor in tensors)

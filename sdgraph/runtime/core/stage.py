"""A source at one input signature: a pure function from flat tensors to flat tensors. It runs only clones."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from sdgraph.host.disk_cache import DiskCache, digest
from sdgraph.runtime.graph import structure, tracing
from sdgraph.runtime.graph.edits import Editor, SideEffectError
from sdgraph.runtime.graph.numbers import Number, NumberUse, expression_of, places_in
from sdgraph.runtime.graph.plan import Arithmetic, Pass, is_random
from sdgraph.runtime.graph.structure import Tensors
from sdgraph.runtime.graph.tracer import Tracer
from sdgraph.runtime.weights.clone import Clone
from sdgraph.runtime.weights.difference import first_difference
from sdgraph.runtime.weights.scan import Scan, is_plain_tensor

from . import verify
from .binding import Binding
from .call import Call, running_inline, with_aliases
from .held import Held
from .lowering import Lowered, Weights
from .source import standing_for


class NotCachedError(Exception):
    """Only what is cached may be used, and this isn't."""


class Stage:
    def __init__(self, call: Call, cache: DiskCache, may_trace: bool) -> None:
        self.source = source = call.source
        self.device, self.cache, self.autocast = source.device, cache, call.autocast
        self._arguments, self._aliases, self._key, self._may_trace = call.outline, call.aliases, call.key, may_trace
        held: list[Tensor] = []
        structure.flatten(call.args[: source.held], held)
        self.held = len(held)  # leading input tensors that stay the same over many calls
        self._lasting = Held.named(call.outline, source.held_names) if source.held_names else Held(range(self.held))
        self._own_numbers = own = len(call.numbers) - len(call.loose.numbers)  # the arguments' follow the source's
        free = source.watch.scan.strengths | source.watch.varying | set(range(own, len(call.numbers)))
        self.binding = Binding(call.numbers, free, self.device)
        self.weights = Weights(source)
        self.result: structure.Outline | None = None  # of the call's result, and its edits to the arguments
        self.origin = "not traced"
        self.is_exact = False  # its products must be as fine as its tensors
        self.arithmetic: Arithmetic | None = None  # that of its products, if they are coarser than its tensors
        self.lowered: Lowered | None = None  # what the backend at work made of it, until that is checked
        self._trace: tracing.Trace | None = None
        self._clone: Clone | None = None
        self._written: list[Any] = []  # the source's numbers after the clone's last run

    def __call__(self, inputs: Tensors) -> list[Tensor]:
        """Run the untouched module or function."""
        return self.call_plain(inputs)

    def call_plain(self, inputs: Tensors, on_host: bool = False, may_autocast: bool = True) -> list[Tensor]:
        clone = self._clone = self._clone or Clone(self.source.watch.scan, self.weights.tensors())
        kernels = nullcontext() if on_host else self.device.own_kernels()
        with kernels, self._autocasting(self.device.home.type) if may_autocast else nullcontext():
            outputs = self._run(clone, inputs, self.binding.numbers)
        self._written = [slot.get() for slot in clone.number_slots]
        return outputs

    def freeze(self) -> None:
        """From now until `release`, it doesn't look at the source, which may then change."""
        _ = self.identity
        weights = self.weights.tensors()
        if self.device.has_addresses:  # a cast swaps a parameter's memory
            weights = [standing_for(w, w.detach()) if type(w) is torch.nn.Parameter else w for w in weights]
        self._clone = Clone(self.source.watch.scan, weights)
        self.weights.pin(weights)

    def release(self) -> None:
        """Keep only what its program needs."""
        self.lowered = self._clone = None
        self.weights.unpin()

    def assume_no_trace(self) -> None:
        """Its program came from running it, and so holds every number as it is."""
        numbers = self.binding.numbers
        guards = [(("number", place), repr(numbers[place])) for place in self.binding.free]
        writes = [(place, ("constant", new)) for place, new in enumerate(self._written) if new is not numbers[place]]
        self._trace = None
        self.binding.uses.clear()
        self.binding.add(NumberUse(list(guards), [], list(writes)))

    def perturbed(self, inputs: Tensors) -> list[Tensor]:
        # On a lazy device the perturbation would join the stage's graph, and be compiled with it.
        return [verify.perturbed(tensor.cpu() if self.device.weights_on_host else tensor) for tensor in inputs]

    def probes(self, inputs: Tensors) -> list[Tensors]:
        """The source's own inputs for a check, placed as these are; none if it has none."""
        if self.source.probes is None:
            return []
        args, _ = structure.rebuild(self._arguments, iter(inputs), iter(self.binding.numbers[self._own_numbers :]))
        found: list[Tensors] = []
        for probe in self.source.probes(*args):
            tensors: list[Tensor] = []
            structure.flatten(probe, tensors)
            pairs = zip(tensors, inputs, strict=True)
            found.append([tensor if given.is_cpu else self.device.upload(tensor) for tensor, given in pairs])
        return found

    @functools.cached_property
    def identity(self) -> str | None:
        """A key that stands for the graph without tracing it. Only stock library code has one."""
        scan, binding = self.source.watch.scan, self.binding
        if (sources := scan.stock_sources()) is None or scan.is_training:
            return None
        fixed = [None if place in binding.free else number for place, number in enumerate(binding.numbers)]
        return digest(scan.description, fixed, sources, self._key, self.device.description)

    def lower(self, example: Tensors, passes: Sequence[Pass] = (), copies_weights: bool = True) -> Lowered:
        """The stage as a graph of ATen operators with its weights as inputs."""
        self.lowered = Lowered(self.trace(example), self.weights, self.binding, self._lasting, passes, copies_weights)
        self.arithmetic = self.lowered.arithmetic
        return self.lowered

    def trace(self, example: Tensors) -> tracing.Trace:
        """Return the stage's graph, from the disk cache if it is there."""
        if self._trace is None:
            with self.source.phases.doing("trace"):
                self._trace = self._load_trace() or self._make_trace(example)
            self.binding.add(self._trace.numbers)
        self.result = self._trace.result
        return self._trace

    def lend_trace(self, other: Stage, example: Tensors) -> bool:
        """If other numbers gave the same graph, let the other stage's program serve these too."""
        if other._trace is None or not other.binding.differs_only_where_free(self.binding):
            return False
        if is_same := self.trace(example).has_graph_of(other._trace):
            other.binding.uses.append(self.trace(example).numbers)
        return is_same

    def _load_trace(self) -> tracing.Trace | None:
        self.origin = "cache"
        trace = self.cache.read_json("graph", self.identity, tracing.Trace.from_json) if self.identity else None
        return trace if trace and trace.numbers.broken_guard(self.binding.numbers) is None else None

    def _make_trace(self, example: Tensors) -> tracing.Trace:
        if not self._may_trace:
            raise NotCachedError
        self.origin = "traced"
        try:
            trace = self._trace_with(self.binding.free, example)
        except tracing.TraceError:
            if not self.binding.free:
                raise
            trace = self._trace_with(set(), example)  # some code takes only a real float
        if self.identity and (data := trace.to_json()) is not None:
            label = f"{self.source.name} {describe_shapes(example)} on {self.device.name}"
            with suppress(AttributeError, KeyError):  # the result's class can't be found by its name
                # Run what a later process will load, so that the verdict reached here holds for it.
                trace = tracing.Trace.from_json(json.loads(json.dumps(data)))
                self.cache.write_json("graph", self.identity, data, label)
        return trace

    def _trace_with(self, symbolic: set[int], example: Tensors) -> tracing.Trace:
        tracer, use, values = Tracer(), NumberUse(), self.binding.numbers
        device = torch.device("cpu") if self.device.traces_on_host else None
        original = self._clone or self.source.watch.scan
        clone = Clone(original, [tracer.fake(w, device) if is_plain_tensor(w) else w for w in original.tensors])
        for tensors in (clone.tensors, self.weights.originals()):  # a class's methods may reach the originals
            for index, tensor in enumerate(tensors):
                tracer.add_weight(tensor, index)
        if strange := next((tensor for tensor in example if not is_plain_tensor(tensor)), None):
            raise structure.OpaqueValueError(f"a {type(strange).__name__} is neither a tensor nor a plain value")
        inputs = with_aliases([tracer.fake(tensor, device) for tensor in example], self._aliases)
        numbers = [Number(n, ("number", place), use) if place in symbolic else n for place, n in enumerate(values)]
        before = Scan(clone.root)
        home = device or next((t.device for t in (*clone.tensors, *inputs) if not t.is_cpu), torch.device("cpu"))
        with self._autocasting(home.type if device else self.device.home.type):
            trace = tracing.trace(tracer, lambda: self._run(clone, inputs, numbers), inputs, use, home)
        if any(map(is_random, trace.graph.nodes)):
            raise SideEffectError("draws random numbers")
        written = [slot.get() for slot in clone.number_slots]
        if difference := first_difference(before, Scan(clone.root)):
            raise SideEffectError(f"changes {difference.name}")
        use.writes += [(place, expression_of(new)) for place, new in enumerate(written) if new is not numbers[place]]
        self._guard_the_rest(use, symbolic)
        assert self.result is not None
        trace.result = self.result
        return trace

    def _guard_the_rest(self, use: NumberUse, symbolic: set[int]) -> None:
        """An attribute that the trace never met may have been read by a way round the clone."""
        expressions = [*use.inputs, *(guard for guard, _ in use.guards), *(new for _, new in use.writes)]
        met = {place for expression in expressions for place in places_in(expression)}
        for place in sorted(self.binding.free):
            number, itself = self.binding.numbers[place], ("number", place)
            if place in symbolic and (place in met or place >= self._own_numbers):
                use.guards.append((("kind", itself), repr(type(number).__name__)))
            else:
                use.guards.append((itself, repr(number)))

    def _run(self, clone: Clone, inputs: Tensors, numbers: Sequence[Any]) -> list[Tensor]:
        clone.set_numbers(numbers)
        tensors = iter(with_aliases(list(inputs), self._aliases))
        args, kwargs = arguments = structure.rebuild(self._arguments, tensors, iter(numbers[self._own_numbers :]))
        editor = Editor(arguments)
        with running_inline():
            result = clone.root(*args, **kwargs)
        edits = editor.edits()
        editor.require_repeatable(result, edits)
        outputs: list[Tensor] = []
        self.result = structure.flatten((result, edits), outputs)
        return outputs

    def _autocasting(self, kind: str) -> AbstractContextManager[Any]:
        # A graph would go on reading cached casts of the weights after they are freed.
        return torch.autocast(kind, self.autocast, cache_enabled=False) if self.autocast else nullcontext()


def describe_shapes(tensors: Tensors) -> str:
    return ", ".join("x".join(map(str, tensor.shape)) or "scalar" for tensor in tensors)

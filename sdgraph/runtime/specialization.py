"""A wrapped module at one signature, as a pure function from flat tensors to flat tensors. Backends build from this.

It only ever runs a clone of the module, so tracing and checking have no effect on the user's objects.
"""

from __future__ import annotations

import functools
import itertools
import json
import logging
import os
import re
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from sdgraph.host.disk_cache import DiskCache, digest

from . import signature
from .guards.clone import Clone
from .guards.scalars import ScalarUse, SymbolicFloat, expression_of, indices_in
from .guards.snapshot import first_difference
from .guards.subclasses import Form, is_plain_tensor
from .guards.trusted_globals import (
    Variables,
    are_current,
    foreign_function_among,
    recording_functions,
    variables_used_by,
)
from .guards.unread import OptionReadError, Unread, noticing_reads
from .lowering import LoopInvariants, LoweredGraph, lower
from .module import WrappedModule, running_module_code, stand_in_for
from .passes.nodes import info
from .passes.plan import Arithmetic, ConstantKey, Pass, Plan, is_random
from .passes.quantized import rounds_activations
from .program import BoundGraph, Program, WeightSet
from .siblings import row_wise_key
from .signature import Call, OpaqueValueError, ScalarBinding, SideEffectError, Tensors, TreeSpec
from .trace import storage
from .trace.tracer import Tracer, storage_id
from .trace.tracing import Trace, TraceError, trace

if TYPE_CHECKING:
    from .trace.sizes import SymbolicTrace

log = logging.getLogger("sdgraph")


class Backend(Protocol):
    """A runner makes one for each device, as `factory(device)`. Keys, checks and fallbacks are not its job."""

    name: str

    def build(self, specialization: Specialization, example: Tensors) -> Program:
        """Do all the compiling here, or raise."""


class NotCachedError(Exception):
    """The capture mode is "never", and the disk cache lacks this graph or the result of its check."""


class EarlierTrace(NamedTuple):
    """The trace of a closed program, and the state of the module that it is valid for."""

    trace: Trace
    origin: str
    lowered: dict[Hashable, LoweredGraph]
    structure: Hashable
    identities: list[Any]  # the objects whose ids are hashed in `structure`, kept alive so that no id recurs
    environment: dict[str, str | None]
    scalars: ScalarBinding


class Specialization:
    def __init__(self, module: WrappedModule, call: Call, cache: DiskCache, may_trace: bool) -> None:
        self.module, self.device, self.cache, self.autocast = module, module.device, cache, call.autocast
        self._spec, self._aliases, self._key, self.may_trace = call.spec, call.aliases, call.key, may_trace
        self._weight_forms, self.written = call.weight_forms, call.written
        self.invariants = _invariants_of(call, module)
        self._attribute_count = len(call.scalars) - len(call.non_tensors.floats)
        self._layer_numbers = module.changes.snapshot.layer_numbers
        self.argument_count, self.weights_are_inputs = call.argument_count, module.changes.weights_are_inputs
        self.scalars = ScalarBinding(call.scalars, module.symbolic_scalars(call), self.device.upload)
        self.shared, self.backend_name = module.shared_build(call), ""
        self._row_wise_key = self.shared and row_wise_key(module.changes)
        self.weights = WeightSet(module)
        self.result_spec: TreeSpec | None = None  # of the latest run's result, and its edits to the arguments
        # For a block that returns an argument, or one tensor twice: each output's first index in (arguments, outputs).
        self.output_aliases: tuple[int, ...] = ()
        self.graph_origin = "not traced"  # or "traced", "cache", or "resized" (from a symbolic trace)
        self.must_be_exact = False  # forbids matrix products that round their operands, such as int16 ones
        self.arithmetic: Arithmetic | None = None  # set if the lowered graph has such products
        self.bound: BoundGraph | None = None  # what `lower` returned, until the program has been checked
        self.runs_trace = False  # the latest program was built from the trace, and not from a run of the module
        self.on_lower: Callable[[Trace], None] | None = None  # called when a backend asks for the graph
        # Whether the check's reference is computed on the CPU. On Gaudi that is set once the card has failed.
        self.eager_on_host = self.device.placement.weights_on_host
        self._trace: Trace | None = None
        self._lowered: dict[Hashable, LoweredGraph] = self.shared.lowered if self.shared else {}
        self._earlier: EarlierTrace | None = None
        self._variables: Variables = {}  # those that the latest run used
        self._clone: Clone | None = None
        self._scalars_after_run: list[Any] = []

    def __call__(self, inputs: Tensors) -> list[Tensor]:
        return self.run_eagerly(inputs)

    def run_eagerly(self, inputs: Tensors, on_host: bool = False, may_autocast: bool = True) -> list[Tensor]:
        if self._clone is None or not self._clone.can_take(self.scalars.scalars):
            self._clone = Clone(self.module.changes.snapshot, self.weights.tensors(), self.scalars.scalars)
        clone, device_type = self._clone, self.device.weight_device.type
        if on_host and not self.device.placement.weights_on_host:
            clone = Clone(self.module.changes.snapshot, self.module.tensors_on_host(), self.scalars.scalars)
        kernels = nullcontext() if on_host else self.device.eager_kernels()
        with kernels, self._autocasting("cpu" if on_host else device_type) if may_autocast else nullcontext():
            outputs = self._run(clone, inputs, self.scalars.scalars)
        self._scalars_after_run = [slot.get() for slot in clone.scalar_slots]
        return outputs

    def lower(self, example: Tensors, passes: Sequence[Pass] = (), copies_weights: bool = True) -> BoundGraph:
        """Trace the module, run the passes, and bind the result to the module's weights.

        `copies_weights` may be False only for a backend that reads the graph's constants afresh on every replay.
        """
        traced, weights, store, options = self.trace(example), self.weights, self.module.store, self.module.options
        if self.on_lower:
            self.on_lower(traced)
        for weight in weights.weights if copies_weights and not options.is_private else ():
            weight.watch_contents()

        def is_stored(key: ConstantKey) -> bool:
            return weights.store_key(key) in store

        def is_unwatched(placeholder: torch.fx.Node) -> bool:
            return (
                not options.is_private and (weight := weights.behind(placeholder)) is not None and not weight.is_watched
            )

        room, stored = (store.budget.room(), store.bytes_derived_from(weights.weights)) if options.prepacks else (0, 0)
        known = self._lowered
        key = (id(traced), self.backend_name, self.must_be_exact, *(weight.is_watched for weight in weights.weights))
        if key in known and _new_bytes(known[key], is_stored) > room:  # the earlier blocks have used up the budget
            key, room, stored = (*key, "no room"), 0, 0
        if key not in known:
            if options.registry:
                share = options.registry.prepack_share(room, sum(tensor.nbytes for tensor in weights.tensors()))
                room = max(0, share - stored)
            plan = Plan(room, stored, store.budget.is_capped, self.must_be_exact, is_stored, is_unwatched)
            known[key] = lower(traced, passes, plan, self.device, self.invariants)
        if not self.shared:  # a stage keeps only the graph that is in use
            self._lowered = known = {key: known[key]}
        self.bound = BoundGraph(known[key], weights, self.scalars)
        self.arithmetic, self.runs_trace = self.bound.graph.arithmetic, True
        return self.bound

    def trace(self, example: Tensors) -> Trace:
        """Return the module's graph, from the disk cache if it is there."""
        if self._trace is None:
            with self.module.phases.doing("trace"):
                self._trace = self._earlier_trace() or self._siblings_trace(example)
                self._trace = self._trace or self._load_trace() or self._make_trace(example)
            self.module.changes.trusted_globals.add(self._trace.variables)
            if self.shared and not any(known is self._trace for known in self.shared.traces):
                self.shared.traces.append(self._trace)
                self.shared.origin, self.shared.siblings.has_trace = self.graph_origin, True
            self.scalars.add(self._trace.scalars)
            for index in self._trace.outside_literals():
                self.weights.include(index, self._trace.literals[index])
        self.result_spec, self.output_aliases = self._trace.result, self._trace.aliases
        return self._trace

    def for_other_weights(self) -> EarlierTrace | None:
        """What a program for other weights of the same shapes can reuse. It refers to no weight."""
        if self._trace is None or self._trace.outside_literals():
            return None
        state, environment = self.module.changes.state, dict(self.module.changes.environment)
        made_for = state.structure, state.identities, environment, self.scalars
        return EarlierTrace(self._trace, self.graph_origin, self._lowered, *made_for)

    def offer(self, earlier: EarlierTrace | None) -> None:
        self._earlier = earlier

    @property
    def traced(self) -> Trace | None:
        return self._trace

    @property
    def rounds_activations(self) -> bool:
        """Whether the module has products of 8-bit activations. It is False until the module was traced."""
        return self._trace is not None and rounds_activations(self._trace.graph)

    def with_output_aliases(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        """A program's outputs have memory of their own. A block's caller may write to one, and then read its alias."""
        tensors = [*inputs[: self.argument_count], *outputs]
        return [tensors[index] for index in self.output_aliases] or outputs

    def takes_a_siblings_path(self, example: Tensors) -> bool:
        """Whether a sibling block is known to have run the same lines of code as this call will."""
        if self.shared is None:
            return False
        was_not_traced = self.shared.has_program and not self.shared.traces and not self._layer_numbers
        return was_not_traced or bool(self._siblings_trace_at_this_size() or self._symbolic_trace(example))

    @functools.cached_property
    def cache_key(self) -> str | None:
        """Stands for the graph in the disk cache, without a trace. Only unpatched library code has such a key."""
        snapshot, symbolic = self.module.changes.snapshot, self.scalars.symbolic
        if (sources := snapshot.library_sources()) is None or snapshot.is_training:
            return None
        fixed = [None if index in symbolic else value for index, value in enumerate(self.scalars.scalars)]
        return digest(snapshot.description, fixed, sources, self._key, self.device.description, bool(self.shared))

    def freeze(self) -> None:
        """Clone the module now, for a background capture. Until `release`, the user may change the module freely."""
        _ = self.cache_key
        tensors = self.weights.tensors()
        if self.device.placement.has_addresses:  # `module.to(...)` would give a parameter other storage
            tensors = [stand_in_for(t, t.detach()) if type(t) is torch.nn.Parameter else t for t in tensors]
        self._clone = Clone(self.module.changes.snapshot, tensors, self.scalars.scalars)
        self.weights.pinned = (tensors, self.module.tensors)

    def release(self) -> None:
        """Drop what only building and checking need."""
        self.bound = self._clone = self.weights.pinned = None

    def guard_on_all_scalars(self) -> None:
        """For a program that was recorded without a trace, and therefore has every float compiled in."""
        values = self.scalars.scalars
        guards = [(("number", index), repr(values[index])) for index in self.scalars.symbolic]
        writes = [(i, ("constant", new)) for i, new in enumerate(self._scalars_after_run) if new is not values[i]]
        self._trace = None
        self.scalars.uses.clear()
        self.scalars.add(ScalarUse(list(guards), [], list(writes)))

    def extend_guards_of(self, other: Specialization, example: Tensors) -> bool:
        """If this call's floats give the same graph as the other's, let the other's program accept them too."""
        if other._trace is None or not other.scalars.has_same_fixed_scalars(self.scalars):
            return False
        if is_same := self.trace(example).has_graph_of(other._trace):
            other.scalars.uses.append(self.trace(example).scalars)
        return is_same

    def check_inputs(self, inputs: Tensors) -> list[Tensors]:
        """Flatten the result of `WrapOptions.check_inputs`, and put it on the devices that `inputs` are on."""
        if (make := self.module.options.check_inputs) is None:
            return []
        args, _ = signature.unflatten(self._spec, iter(inputs), iter(self.scalars.scalars[self._attribute_count :]))
        found: list[Tensors] = []
        for arguments in make(*args):
            signature.flatten(arguments, tensors := list[Tensor]())
            placed = [t if like.is_cpu else self.device.upload(t) for t, like in zip(tensors, inputs, strict=False)]
            found.append([*placed, *inputs[self.argument_count :]])
        return found

    def _earlier_trace(self) -> Trace | None:
        earlier, self._earlier = self._earlier, None
        if not earlier or earlier.structure != self.module.changes.state.structure:
            return None
        has_same_environment = all(os.environ.get(name) == value for name, value in earlier.environment.items())
        if (
            has_same_environment
            and earlier.scalars.has_same_fixed_scalars(self.scalars)
            and self._accepts(earlier.trace)
        ):
            self.graph_origin, self._lowered = earlier.origin, earlier.lowered
            return earlier.trace
        return None

    def _siblings_trace(self, example: Tensors) -> Trace | None:
        """Return a sibling block's trace at this signature, or make one from a symbolic trace."""
        if self.shared and (known := self._siblings_trace_at_this_size()):
            self.graph_origin = self.shared.origin
            return known
        if symbolic := self._symbolic_trace(example):
            self.graph_origin = "resized"
            return symbolic.for_inputs(example[: self.argument_count])
        return None

    def _siblings_trace_at_this_size(self) -> Trace | None:
        return next(filter(self._accepts, self.shared.traces if self.shared else ()), None)

    def _symbolic_trace(self, example: Tensors) -> SymbolicTrace | None:
        known, arguments = self.shared.siblings.symbolic_traces if self.shared else (), example[: self.argument_count]
        return next((one for one in known if self._accepts(one.trace) and one.accepts(arguments)), None)

    def _accepts(self, traced: Trace) -> bool:
        return traced.scalars.broken_guard(self.scalars.scalars) is None and are_current(traced.variables)

    def _trace_symbolically(self, example: Tensors) -> Trace | None:
        """Return None unless this is a block whose sizes have been seen to vary."""
        registry, siblings = self.module.options.registry, self.shared and self.shared.siblings
        if not (
            registry and siblings and siblings.may_trace_symbolically and (siblings.has_trace or registry.sizes_vary)
        ):
            return None
        from .trace.sizes import SymbolicTrace  # it imports sympy and Dynamo, which takes a second

        symbolic = SymbolicTrace(arguments := example[: self.argument_count])
        try:
            symbolic.finish(self._trace_with(self.scalars.symbolic, example, symbolic))
            traced = symbolic.for_inputs(arguments)
        except OptionReadError:
            raise
        except Exception as error:  # an ordinary trace will raise it again, unless symbolic sizes were its cause
            log.debug("%s can't be traced with symbolic sizes: %s", self.module.name, error)
            siblings.may_trace_symbolically = False
            return None
        siblings.symbolic_traces.append(symbolic)
        if not self.weights_are_inputs and not symbolic.trace.scalars.inputs and symbolic.is_row_wise:
            registry.row_wise[self._row_wise_key, arguments[0].dtype] = symbolic
        return traced

    def _load_trace(self) -> Trace | None:
        self.graph_origin = "cache"
        loaded = self.cache.read_json("graph", self.cache_key, storage.from_json) if self.cache_key else None
        return loaded if loaded and self._accepts(loaded) else None

    def _make_trace(self, example: Tensors) -> Trace:
        if not self.may_trace:
            raise NotCachedError
        self.graph_origin = "traced"
        try:
            traced = self._trace_symbolically(example) or self._trace_with(self.scalars.symbolic, example)
        except TraceError:
            if not self.scalars.symbolic:
                raise
            traced = self._trace_with(set(), example)  # some code takes only a real float
        if self.cache_key and (data := storage.to_json(traced)) is not None:
            label = (
                f"{self.module.name} {signature.describe_shapes(example[: self.argument_count])} on {self.device.name}"
            )
            with suppress(AttributeError, KeyError):  # the result's class can't be found by its name
                # Use the graph that a later process will load, so that the check made here holds for that process too.
                traced = storage.from_json(json.loads(json.dumps(data)))
                self.cache.write_json("graph", self.cache_key, data, label)
        return traced

    def _trace_with(self, symbolic: set[int], example: Tensors, sizes: Any = None) -> Trace:
        """`symbolic` has the indices of the floats to trace symbolically. `sizes` is a SymbolicTrace, or None."""
        device = torch.device("cpu") if self.device.placement.traces_on_host else None
        tracer, use = Tracer(sizes and sizes.shape_env, device), ScalarUse()
        original = self._clone or self.module.changes.snapshot
        scalars = [
            SymbolicFloat(x, ("number", i), use) if i in symbolic else x for i, x in enumerate(self.scalars.scalars)
        ]
        clone = Clone(original, [tracer.fake(t) if is_plain_tensor(t) else t for t in original.tensors], scalars)
        for tensors in (clone.tensors, self.weights.originals()):  # a class's methods may reach the original weights
            for index, tensor in enumerate(tensors):
                tracer.add_weight(tensor, index)
        if subclass := next((type(tensor) for tensor in example if not is_plain_tensor(tensor)), None):
            raise OpaqueValueError(f"a {subclass.__name__} is neither a tensor nor a plain value")
        # A tensor subclass can't be made from a fake tensor, so the parts of such a weight stay real.
        are_real = [False] * self.argument_count
        for form in self._weight_forms:
            are_real += [True] * form.count if isinstance(form, Form) else [False]
        forms = itertools.zip_longest(example, are_real, sizes.layouts if sizes else ())
        inputs = [tensor if is_real else tracer.fake(tensor, None, layout) for tensor, is_real, layout in forms]
        inputs = signature.with_aliases(inputs, self._aliases)
        before = self.module.changes.snapshot_of(clone.root, clone.callables)
        tracer.module_paths.add_root(getattr(clone.root, "__self__", clone.root))
        where = device or next((t.device for t in (*clone.tensors, *inputs) if not t.is_cpu), torch.device("cpu"))
        with self._autocasting((device or self.device.weight_device).type):
            weight_count = len(inputs) - self.argument_count
            traced = trace(tracer, lambda: self._run(clone, inputs, scalars), inputs, use, where, weight_count)
        if any(map(is_random, traced.graph.nodes)):
            raise SideEffectError("draws random numbers")
        written = [slot.get() for slot in clone.scalar_slots]
        if difference := first_difference(before, self.module.changes.snapshot_of(clone.root, clone.callables)):
            raise SideEffectError(f"changes {difference.name}")
        use.writes += [(index, expression_of(new)) for index, new in enumerate(written) if new is not scalars[index]]
        self._guard_unused_scalars(use, symbolic)
        assert self.result_spec is not None
        traced.result, traced.aliases, traced.variables = self.result_spec, self.output_aliases, self._variables
        return traced

    def _guard_unused_scalars(self, use: ScalarUse, symbolic: set[int]) -> None:
        """Guard on the exact value of each float attribute that the trace didn't use, and on the type of the others.

        The code may have read such an attribute from the original module instead of the clone, which compiles it in.
        """
        expressions = [*use.inputs, *(guard for guard, _ in use.guards), *(new for _, new in use.writes)]
        used = {index for expression in expressions for index in indices_in(expression)}
        # In ComfyUI's low-vram mode, each layer can reach the LoRA strengths of all the other layers.
        slots = self.module.changes.snapshot.scalar_slots if self.cache_key else ()
        of_others = {index for index, slot in enumerate(slots) if type(slot.holder) is tuple}
        for index in sorted(self.scalars.symbolic):
            value, itself = self.scalars.scalars[index], ("number", index)
            is_free = index in symbolic and (
                index in used or index in self._layer_numbers or index >= self._attribute_count or index in of_others
            )
            use.guards.append((("kind", itself), repr(type(value).__name__)) if is_free else (itself, repr(value)))

    def _run(self, clone: Clone, inputs: Tensors, scalars: Sequence[Any]) -> list[Tensor]:
        clone.set_scalars(scalars)
        tensors, floats = signature.with_aliases(list(inputs), self._aliases), scalars[self._attribute_count :]
        for index in self.written:
            tensors[index] = tensors[index].clone()

        def masked(leaf: TreeSpec) -> Any:
            return clone.callables[leaf[1]] if leaf[0] == "callable" else Unread(leaf[1])

        args, kwargs = arguments = signature.unflatten(self._spec, iter(tensors), iter(floats), masked)
        recorder, outputs = signature.EditRecorder(signature.containers_in(arguments)), list[Tensor]()
        parts = iter(tensors[self.argument_count :])
        weights = [form.rebuild(parts) if isinstance(form, Form) else next(parts) for form in self._weight_forms]
        clone.set_input_weights(weights)
        try:
            with running_module_code(), noticing_reads(), recording_functions() as ran:
                result = clone.root(*args, **kwargs)
            for slot, weight in zip(clone.input_weights, weights, strict=True):
                if slot.get() is not weight:
                    raise SideEffectError(f"changes {slot.key}")
        finally:
            clone.set_input_weights([None] * len(weights))
        self.result_spec = recorder.flatten_outcome(result, outputs)
        if self.shared:
            self.output_aliases = self._find_aliases(tensors[: self.argument_count], outputs)
        self._variables = variables_used_by(ran)
        self.module.changes.trusted_globals.add(self._variables)
        if patched := foreign_function_among(self._variables, ran):
            raise SideEffectError(f"runs {patched}, which is another package's function with a state of its own")
        return [*outputs, *(tensors[index] for index in self.written)]

    def _find_aliases(self, arguments: Tensors, outputs: Tensors) -> tuple[int, ...]:
        ids, count = [*map(id, arguments), *map(id, outputs)], len(arguments)
        firsts = tuple(map(ids.index, ids[count:]))
        if self.device.placement.has_addresses or any(isinstance(tensor, FakeTensor) for tensor in arguments):
            given = set(map(storage_id, arguments))
            if any(first >= count and storage_id(one) in given for one, first in zip(outputs, firsts, strict=True)):
                raise SideEffectError("returns a view of an argument")
        return () if firsts == tuple(range(count, len(ids))) else firsts

    def _autocasting(self, device_type: str) -> AbstractContextManager[Any]:
        # With autocast's cache on, a device graph would go on reading the cached casts after they are freed.
        return torch.autocast(device_type, self.autocast, cache_enabled=False) if self.autocast else nullcontext()


def _new_bytes(graph: LoweredGraph, is_stored: Callable[[ConstantKey], bool]) -> int:
    """The memory that binding a graph to a module's weights would take."""
    return sum(info(node).nbytes for node, key in graph.constants.items() if key.recipe and not is_stored(key))


def _invariants_of(call: Call, module: WrappedModule) -> LoopInvariants:
    if keywords := module.options.invariant_keywords:
        names = [re.split(r"[.\[]", path)[0] for path in signature.leaf_names(call.spec, "tensor")]
        return LoopInvariants([index for index, name in enumerate(names) if name in keywords], are_compared=True)
    signature.flatten(call.args[: module.options.invariant_args], tensors := list[Tensor]())
    return LoopInvariants(range(len(tensors)))

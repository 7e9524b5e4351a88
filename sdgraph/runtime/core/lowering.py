"""A stage after its passes: constants, a per-request prologue, and the graph that runs on every call."""

from __future__ import annotations

import functools
import uuid
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from sdgraph._float32 import HALF_TYPES
from sdgraph.host.disk_cache import digest
from sdgraph.runtime.graph.deduplicate import deduplicate
from sdgraph.runtime.graph.hoist import VIEWS, hoist
from sdgraph.runtime.graph.nodes import aten, calls, info
from sdgraph.runtime.graph.plan import Pass, Plan
from sdgraph.runtime.graph.simplify import reads_strides, simplify
from sdgraph.runtime.graph.structure import Tensors
from sdgraph.runtime.graph.tracing import Trace
from sdgraph.runtime.weights.scan import is_plain_tensor
from sdgraph.runtime.weights.store import Weight, poll_weights

from . import aside
from .binding import Binding
from .held import Held
from .source import Source


class Weights:
    """The weights that one stage reads, and the versions of them that its program has seen."""

    def __init__(self, source: Source) -> None:
        self.source, self.store = source, source.store
        self.records = list(source.watch.state.weights)  # the module's own come first, in the order of the scan
        self.seen_versions = self.versions()
        self._pinned: tuple[list[Tensor], list[Tensor]] | None = None

    def versions(self) -> list[int]:
        return [weight.version for weight in self.records]

    @property
    def have_changed(self) -> bool:
        return self.seen_versions != self.versions()

    def include(self, tensor: Tensor) -> Weight:
        """Add a tensor that the trace has read, though the scan of the module did not find it."""
        weight = self.source.watch.include(tensor)
        self.records, self.seen_versions = [*self.records, weight], [*self.seen_versions, weight.version]
        return weight

    def pin(self, tensors: list[Tensor]) -> None:
        """Use these tensors until `unpin`, whatever happens to the module meanwhile."""
        self._pinned = (tensors, self.source.weights)

    def unpin(self) -> None:
        self._pinned = None

    def tensors(self) -> list[Tensor]:
        return self._pinned[0] if self._pinned else self.source.traced_weights()

    def originals(self) -> list[Tensor]:
        return self._pinned[1] if self._pinned else self.source.weights

    @functools.cached_property
    def sentinel(self) -> int | None:
        """The index of the smallest floating-point parameter.

        Programs refer to a clone of that parameter, so `module.to(...)` frees its storage. The store hears of that
        through a weak reference and has the programs closed, which frees the other old weights.
        """
        sizes = {index: weight.numel() for index, weight in enumerate(self.tensors()) if _is_cast(weight)}
        return min(filter(sizes.get, sizes), key=sizes.__getitem__, default=None)


class Lowered:
    """Run it as `main(*constants, *arguments(inputs))`, then pass the outputs through `own`."""

    def __init__(
        self, trace: Trace, weights: Weights, binding: Binding, held: Held, passes: Sequence[Pass], copies_weights: bool
    ) -> None:
        """`copies_weights` is true unless the backend is known to read the constants afresh on every replay."""
        source, self._weights, self._binding = weights.source, weights, binding
        self._device = device = source.device
        self.output_strides, self.ledger = trace.output_strides, source.store.ledger
        # A comparison would cut a lazy graph in two, and a copy may have other strides.
        may_compare = device.has_addresses and not reads_strides(trace.graph)
        self._held = held if device.holds_values and (may_compare or not held.is_compared) else Held()
        graph = fx.Graph()
        graph.output(graph.graph_copy(trace.graph, {}))
        store, literals = weights.store, trace.literals
        if device.traces_on_host and not device.weights_on_host:  # constants are computed on the device too
            _move(graph, device.torch_device)
            literals = [device.upload(literal) for literal in literals]
        read = _weights_read_by(graph, weights, trace.literals, copies_weights)
        room, held_bytes = (self.ledger.room(), store.bytes_derived_from(weights.records)) if source.pack else (0, 0)
        plan = Plan(room, store, self.ledger.is_capped, held_bytes)
        for rewrite in () if reads_strides(graph) else (simplify, deduplicate, *passes):
            aside.stop_if_abandoned()
            plan.survey(graph)
            rewrite(graph, plan)
        self.arithmetic = plan.arithmetic
        parts = hoist(graph, plan, self._held.positions)
        if self._held.is_compared and not _count_operators(parts.prologue):
            self._held, parts = Held(), hoist(graph, plan, ())
        if device.weights_on_host:
            for part in (parts.prologue, parts.main):
                _move(part, device.torch_device)
        self.prologue, self.main = (fx.GraphModule(nn.Module(), part) for part in (parts.prologue, parts.main))
        self.operators = _count_operators(parts.main)
        self.facts = {"operators": self.operators, **plan.facts}
        self.fingerprint = digest(self.prologue.code, self.main.code, [info(node) for node in parts.constants])
        self._constant_nodes = parts.constants
        self._compute = functools.partial(_place_constant, weights, literals)
        self._stored = [
            store.constant(
                str(plan.key(node)),
                [read[leaf] for leaf in _placeholders_of(node) if leaf in read],
                0 if node.op == "placeholder" else info(node).nbytes,
            )
            for node in parts.constants
        ]
        # A write to an unwatched sentinel would go unnoticed, so its clone is refreshed before every call.
        self._unwatched_clones = [
            (position, node)
            for position, node in enumerate(parts.constants)
            if node.meta.get("unwatched") and node.meta.get("weight", -1) == weights.sentinel
        ]
        self.refresh()

    def refresh(self) -> None:
        constants = []
        for stored, node in zip(self._stored, self._constant_nodes, strict=True):
            constants.append(stored.value(functools.partial(self._compute, node)))
            if aside.is_aside():  # the caller may write to a weight now, and undo that before its next call
                poll_weights(stored.weights)
        self.constants = constants
        self._constant_storages = {self._storage(constant) for constant in self.constants}
        self._held_inputs: Tensors | None = None
        self._held_values: Tensors = ()

    def arguments(self, inputs: Tensors) -> list[Tensor]:
        """Swap the held inputs for what depends on them. It is computed again only when they change."""
        for position, node in self._unwatched_clones:
            self.constants[position].copy_(self._weights.tensors()[node.meta["weight"]])
        held, others = self._held.split(inputs)
        if held and (self._held_inputs is None or not self._held.are_unchanged(held, self._held_inputs)):
            self._held_inputs, held = None, list(self._held.kept(held))
            self._held_values = self.prologue.forward(*self.constants, *self._placed(held))
            self._held_inputs = held
            self._device.launch(self._held_values)
        return [*self._held_values, *self._placed(others), *self._binding.vector()]

    def run_afresh(self, inputs: Tensors) -> Tensors:
        """Run both graphs with nothing kept from before that was rounded."""
        pairs = zip(self._constant_nodes, self.constants, strict=True)
        constants = [value if _is_unrounded(node) else self._compute(node) for node, value in pairs]
        held, others = self._held.split(inputs)
        values = self.prologue.forward(*constants, *held)
        return self.main.forward(*constants, *values, *others, *self._binding.vector())

    @property
    def held_values(self) -> int:
        """How many of `arguments` stay the same objects until the held inputs change."""
        return len(self._held_values)

    def own(self, outputs: Tensors, arguments: Tensors) -> list[Tensor]:
        """Give each output its own memory, and the strides that eager gives it."""
        if not self._device.has_addresses:
            return self.copies(outputs)
        taken, owned = {self._storage(argument) for argument in arguments}, []
        for output, strides in zip(outputs, self.output_strides, strict=True):
            storage = self._storage(output)
            if storage in taken or storage in self._constant_storages or output.stride() != strides:
                output = copy_with_strides(output, strides)
            taken.add(storage)
            owned.append(output)
        return owned

    def copies(self, outputs: Tensors) -> list[Tensor]:
        if not self._device.has_addresses:
            return [output.clone() for output in outputs]  # free in a lazy graph, which can't write into a view
        return list(map(copy_with_strides, outputs, self.output_strides))

    def _storage(self, tensor: Tensor) -> int:
        is_opaque = tensor.is_mkldnn or not self._device.has_addresses
        return 0 if is_opaque else tensor.untyped_storage()._cdata

    def _placed(self, inputs: Tensors) -> Tensors:
        device = self._device
        return [device.upload(tensor) for tensor in inputs] if device.traces_on_host else inputs


def copy_with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    if tensor.stride() == strides or 0 in strides:
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _weights_read_by(
    graph: fx.Graph, view: Weights, literals: list[Tensor], copies_weights: bool
) -> dict[fx.Node, Weight]:
    """Return the Weight behind each placeholder that has one. Give every constant placeholder its key in the store."""
    read, salt = {}, uuid.uuid4().hex  # literals are numbered per trace, so two traces must not share their keys
    for node in graph.find_nodes(op="placeholder"):
        if "weight" in node.meta:
            read[node] = view.records[node.meta["weight"]]
            node.meta["key"] = read[node].key + " clone" * (node.meta["weight"] == view.sentinel)
        elif "literal" in node.meta:
            node.meta["key"] = f"{salt} {node.meta['literal']}"
            if node.meta.get("shared"):
                read[node] = view.include(literals[node.meta["literal"]])
    for node, weight in read.items() if not view.source.watch.is_private else ():
        if copies_weights:
            weight.watch_contents()
        node.meta["unwatched"] = not weight.is_watched
    return read


def _placeholders_of(node: fx.Node) -> list[fx.Node]:
    found = [node]
    for current in found:  # it grows meanwhile
        found += [operand for operand in current.all_input_nodes if operand not in found]
    return [leaf for leaf in found if leaf.op == "placeholder"]


def _count_operators(graph: fx.Graph) -> int:
    return sum(node.op == "call_function" for node in graph.nodes)


def _is_cast(weight: Tensor) -> bool:
    return isinstance(weight, nn.Parameter) and is_plain_tensor(weight) and weight.is_floating_point()


def _place_constant(view: Weights, literals: list[Tensor], node: fx.Node) -> Tensor:
    aside.stop_if_abandoned()
    device, weights = view.source.device, view.tensors()
    if device.has_addresses or device.weights_on_host:
        value = _evaluate(node, weights, literals, {}).detach()
        if view.sentinel is not None and not value.is_mkldnn and _share_memory(value, weights[view.sentinel]):
            copied = [weight.clone() if place == view.sentinel else weight for place, weight in enumerate(weights)]
            value = _evaluate(node, copied, literals, {}).detach()
        if not value.is_mkldnn and 0 in value.stride():
            value = value.contiguous()  # an expanded tensor can't be refreshed in place
        return device.upload(value) if device.weights_on_host else value
    # A lazy graph follows the very tensor that it was given: a weight stays itself, and the rest get their own memory.
    value = _evaluate(node, weights, literals, {})
    return value if "weight" in node.meta else value.clone(memory_format=torch.contiguous_format)


def _share_memory(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage()._cdata == other.untyped_storage()._cdata


def _evaluate(node: fx.Node, weights: list[Tensor], literals: list[Tensor], known: dict[fx.Node, Any]) -> Any:
    if node in known:
        return known[node]
    if node.op == "placeholder":
        return weights[node.meta["weight"]] if "weight" in node.meta else literals[node.meta["literal"]]
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: _evaluate(source, weights, literals, known))
    known[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    return known[node]


def _is_unrounded(node: fx.Node) -> bool:
    return _only_moves_weights(node) or (
        info(node).dtype not in HALF_TYPES and all(map(_only_moves_weights, node.all_input_nodes))
    )


def _only_moves_weights(node: fx.Node) -> bool:
    moves = calls(node, *VIEWS, aten.cat.default, aten.contiguous.default)
    return node.op == "placeholder" or (moves and all(map(_only_moves_weights, node.all_input_nodes)))


def _move(graph: fx.Graph, device: torch.device) -> None:
    """A trace names the device that it was made on, in every `arange` and `to`."""
    for node in graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda value: device if isinstance(value, torch.device) else value
        )

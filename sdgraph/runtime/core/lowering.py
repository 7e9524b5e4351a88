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

from . import aside
from .binding import Binding
from .held import Held
from .source import Source


class Weights:
    """A stage's view of its source's weights. While it is pinned, changes of the source don't reach it."""

    def __init__(self, source: Source) -> None:
        self.source, self.store = source, source.packed
        self._pinned: tuple[list[Tensor], list[Tensor], int] | None = None

    def pin(self, tensors: list[Tensor]) -> None:
        self._pinned = (tensors, self.source.weights, self.edition())

    def unpin(self) -> None:
        self._pinned = None

    def tensors(self) -> list[Tensor]:
        return self._pinned[0] if self._pinned else self.source.traced_weights()

    def originals(self) -> list[Tensor]:
        return self._pinned[1] if self._pinned else self.source.weights

    @functools.cached_property
    def smallest(self) -> int | None:
        """Programs hold a copy of this one. Its own memory is then freed by a cast, which the watch hears of."""
        sizes = {place: weight.numel() for place, weight in enumerate(self.tensors()) if _is_cast(weight)}
        return min(filter(sizes.get, sizes), key=sizes.__getitem__, default=None)

    def edition(self) -> int:
        return self._pinned[2] if self._pinned else self.source.packed.edition


class Lowered:
    """Run it as `main(*constants, *arguments(inputs))`, then pass the outputs through `own`."""

    def __init__(self, trace: Trace, weights: Weights, binding: Binding, held: Held, passes: Sequence[Pass]) -> None:
        source, self._weights, self._binding = weights.source, weights, binding
        self._device = device = source.device
        self.output_strides, self.ledger = trace.output_strides, source.packed.ledger
        # A comparison would cut a lazy graph in two, and a copy may have other strides.
        may_compare = device.has_addresses and not reads_strides(trace.graph)
        self._held = held if device.holds_values and (may_compare or not held.is_compared) else Held()
        graph = fx.Graph()
        graph.output(graph.graph_copy(trace.graph, {}))
        store, literals = weights.store, trace.literals
        if device.traces_on_host and not device.weights_on_host:  # constants are computed on the device too
            _move(graph, device.torch_device)
            literals = [device.upload(literal) for literal in literals]
        room, held_bytes = (self.ledger.room(), store.nbytes) if source.pack else (0, 0)
        plan = Plan(room, store, uuid.uuid4().hex, self.ledger.is_capped, held_bytes)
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
        self._packed = [
            store.get(
                str(plan.key(node)),
                functools.partial(self._compute, node),
                0 if node.op == "placeholder" else info(node).nbytes,
                weights.edition(),
            )
            for node in parts.constants
        ]
        self.refresh()

    def refresh(self) -> None:
        pairs, edition = zip(self._packed, self._constant_nodes, strict=True), self._weights.edition()
        self.constants = [packed.value(functools.partial(self._compute, node), edition) for packed, node in pairs]
        self._constant_storages = {self._storage(constant) for constant in self.constants}
        self._held_inputs: Tensors | None = None
        self._held_values: Tensors = ()

    def arguments(self, inputs: Tensors) -> list[Tensor]:
        """Swap the held inputs for what depends on them. It is computed again only when they change."""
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


def _count_operators(graph: fx.Graph) -> int:
    return sum(node.op == "call_function" for node in graph.nodes)


def _is_cast(weight: Tensor) -> bool:
    return isinstance(weight, nn.Parameter) and is_plain_tensor(weight) and weight.is_floating_point()


def _place_constant(view: Weights, literals: list[Tensor], node: fx.Node) -> Tensor:
    aside.stop_if_abandoned()
    device, weights = view.source.device, view.tensors()
    if device.has_addresses or device.weights_on_host:
        value = _evaluate(node, weights, literals, {}).detach()
        if view.smallest is not None and not value.is_mkldnn and _share_memory(value, weights[view.smallest]):
            copied = [weight.clone() if place == view.smallest else weight for place, weight in enumerate(weights)]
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

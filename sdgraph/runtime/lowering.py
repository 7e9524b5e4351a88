"""A stage after its passes: constants, a per-request prologue, and the graph that runs on every call."""

from __future__ import annotations

import functools
import uuid
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from .disk_cache import digest
from .nodes import info
from .passes.deduplicate import deduplicate
from .passes.hoist import hoist
from .passes.plan import Pass, Plan
from .passes.simplify import reads_strides, simplify
from .source import Source
from .stage import Stage, Tensors


class Lowered:
    """Run it as `main(*constants, *arguments(inputs))`, then pass the outputs through `own`."""

    def __init__(self, stage: Stage, example: Tensors, passes: Sequence[Pass]) -> None:
        trace = stage.trace(example)
        self._stage, self.output_strides = stage, trace.output_strides
        self._held = stage.held if stage.device.holds_values else 0
        graph = fx.Graph()
        graph.output(graph.graph_copy(trace.graph, {}))
        store = stage.source.derived
        plan = Plan(store.budget.room() if stage.source.pack else 0, store, salt=uuid.uuid4().hex)
        for rewrite in () if reads_strides(graph) else (simplify, deduplicate, *passes):
            plan.survey(graph)
            rewrite(graph, plan)
        parts = hoist(graph, plan, self._held)
        if stage.device.traces_on_host:
            for part in (parts.prologue, parts.main):
                _move(part, stage.device.torch_device)
        self.prologue, self.main = (fx.GraphModule(nn.Module(), part) for part in (parts.prologue, parts.main))
        self.operators = sum(node.op == "call_function" for node in parts.main.nodes)
        self.fingerprint = digest(self.prologue.code, self.main.code, [info(node) for node in parts.constants])
        self._derived = [
            store.get(
                str(plan.key(node)),
                functools.partial(_place_constant, stage.source, trace.literals, node),
                0 if node.op == "placeholder" else info(node).nbytes,
            )
            for node in parts.constants
        ]
        self.refresh()

    def refresh(self) -> None:
        self.constants = [derived.value for derived in self._derived]
        self._constant_storages = {_storage(constant) for constant in self.constants}
        self._held_inputs: Tensors | None = None
        self._held_values: Tensors = ()

    def arguments(self, inputs: Tensors) -> list[Tensor]:
        """Swap the held inputs for what depends on them. It is computed again only for other tensors."""
        count, last = self._held, self._held_inputs
        if count and (last is None or any(new is not old for new, old in zip(inputs, last, strict=False))):
            self._held_inputs = None
            self._held_values = self.prologue.forward(*self.constants, *self._placed(inputs[:count]))
            self._held_inputs = inputs[:count]
            self._stage.device.launch(self._held_values)
        return [*self._held_values, *self._placed(inputs[count:])]

    @property
    def held_values(self) -> int:
        """How many of `arguments` stay the same objects until the held inputs change."""
        return len(self._held_values)

    def own(self, outputs: Tensors, arguments: Tensors) -> list[Tensor]:
        """Give each output its own memory, and the strides that eager gives it."""
        if self._stage.device.traces_on_host:
            return [output.clone() for output in outputs]  # free in a lazy graph
        taken, owned = {_storage(argument) for argument in arguments}, []
        for output, strides in zip(outputs, self.output_strides, strict=True):
            storage = _storage(output)
            if storage in taken or storage in self._constant_storages or output.stride() != strides:
                output = copy_with_strides(output, strides)
            taken.add(storage)
            owned.append(output)
        return owned

    def _placed(self, inputs: Tensors) -> Tensors:
        device = self._stage.device
        return [device.upload(tensor) for tensor in inputs] if device.traces_on_host else inputs


def copy_with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    if tensor.stride() == strides or 0 in strides or tensor.device.type == "hpu":  # Gaudi can't write into a view
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _storage(tensor: Tensor) -> int:
    is_opaque = tensor.is_mkldnn or tensor.device.type in ("lazy", "xla", "hpu")
    return 0 if is_opaque else tensor.untyped_storage()._cdata


def _place_constant(source: Source, literals: list[Tensor], node: fx.Node) -> Tensor:
    value = _evaluate(node, source.traced_weights(), literals, {})
    if not value.is_mkldnn and 0 in value.stride():
        value = value.contiguous()  # an expanded tensor can't be refreshed in place
    return source.device.upload(value) if source.device.traces_on_host else value


def _evaluate(node: fx.Node, weights: list[Tensor], literals: list[Tensor], known: dict[fx.Node, Any]) -> Any:
    if node.op == "placeholder":
        return (weights[node.meta["weight"]] if "weight" in node.meta else literals[node.meta["literal"]]).detach()
    if node not in known:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: _evaluate(source, weights, literals, known))
        known[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    return known[node]


def _move(graph: fx.Graph, device: torch.device) -> None:
    """A trace names the device that it was made on, in every `arange` and `to`."""
    for node in graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda value: device if isinstance(value, torch.device) else value
        )

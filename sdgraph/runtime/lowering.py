"""Runs the passes over a trace, and splits the result by how often each value changes. No weight is read here."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from sdgraph.host.disk_cache import digest

from . import background
from .device import Device
from .passes.hoist import hoist
from .passes.low_rank import split_low_rank_updates
from .passes.nodes import info
from .passes.plan import Arithmetic, ConstantKey, Pass, Plan
from .passes.quantized import recognise_quantized
from .passes.simplify import deduplicate, make_reinterpretations_safe, reads_strides, simplify
from .trace.tracing import Trace


@dataclass(frozen=True)
class LoopInvariants:
    """The input tensors that stay the same over many calls."""

    indices: Sequence[int] = ()
    are_compared: bool = False  # by value on every call, since a user can write to a tensor without replacing it


@dataclass(frozen=True)
class LoweredGraph:
    """It refers to weights by their index only, so `BoundGraph` can bind it to any module of the same structure."""

    constants: dict[fx.Node, ConstantKey]  # the values that depend only on weights; both graphs take them first
    prologue: fx.GraphModule  # from (constants, loop-invariant inputs) to loop-invariant values
    main: fx.GraphModule  # from (constants, loop-invariant values, the other inputs) to the outputs
    invariants: LoopInvariants
    literals: list[Tensor]
    output_strides: list[tuple[int, ...]]
    arithmetic: Arithmetic | None  # that of its products, if they are coarser than its tensors
    facts: dict[str, object]  # for the report
    fingerprint: str  # a hash of the generated code
    # What a backend makes from this graph alone, such as compiled code. The programs of sibling blocks share it.
    shared: dict[str, Any] = field(default_factory=dict)


def lower(trace: Trace, passes: Sequence[Pass], plan: Plan, device: Device, invariants: LoopInvariants) -> LoweredGraph:
    graph, placement, literals = fx.Graph(), device.placement, trace.literals
    graph.output(graph.graph_copy(trace.graph, {}))
    # Comparing inputs would cut a lazy graph in two, and the copy that they are compared with may have other strides.
    may_compare = placement.has_addresses and not reads_strides(graph)
    if not placement.has_prologue or (invariants.are_compared and not may_compare):
        invariants = LoopInvariants()
    if not reads_strides(graph):
        split_low_rank_updates(graph)
    if device.weight_device.type == "cpu" and not reads_strides(graph):
        plan.literals = literals
        recognise_quantized(graph, plan)
    if placement.traces_on_host and not placement.weights_on_host:  # then the constants are computed on the device
        _move(graph, device.torch_device)
        literals = [device.upload(literal) for literal in literals]
    for rewrite in () if reads_strides(graph) else (simplify, deduplicate, *passes, make_reinterpretations_safe):
        background.stop_if_abandoned()
        plan.survey(graph)
        rewrite(graph, plan)
    parts = hoist(graph, plan, invariants.indices)
    if invariants.are_compared and not _count_operators(parts.prologue):  # comparing them would save nothing
        invariants, parts = LoopInvariants(), hoist(graph, plan, ())
    for part in (parts.prologue, parts.main) if placement.weights_on_host else ():
        _move(part, device.torch_device)
    prologue, main = (fx.GraphModule(nn.Module(), part) for part in (parts.prologue, parts.main))
    constants = {node: key for node in parts.constants if (key := plan.key(node))}
    facts = {"operators": _count_operators(parts.main), **plan.facts}
    fingerprint = digest(prologue.code, main.code, [info(node) for node in constants])
    return LoweredGraph(
        constants, prologue, main, invariants, literals, trace.output_strides, plan.arithmetic, facts, fingerprint
    )


def _count_operators(graph: fx.Graph) -> int:
    return sum(node.op == "call_function" for node in graph.nodes)


def _move(graph: fx.Graph, device: torch.device) -> None:
    """A trace names the device that it was made on in every `arange` and `to`. Put another device there."""
    for node in graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda value: device if isinstance(value, torch.device) else value
        )

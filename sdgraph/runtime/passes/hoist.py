"""Splits a graph by how often its values change: with the weights, per request, or on every call."""

import enum
from collections.abc import Container
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from .nodes import aten, calls
from .plan import Plan, is_random

VIEWS = (aten.t.default, aten.transpose.int, aten.permute.default, aten.slice.Tensor, aten.unsqueeze.default)


def as_bytes(weight: Tensor) -> Tensor:
    """View an fp8 weight as uint8. This is done before the weight is uploaded, since few devices have fp8 types."""
    return weight.view(torch.uint8)


class _Changes(enum.IntEnum):
    WITH_WEIGHTS = 0
    PER_REQUEST = 1
    PER_CALL = 2


@dataclass
class Hoisted:
    constants: list[fx.Node]  # nodes of the original graph; both graphs take their values first
    prologue: fx.Graph  # from (constants, loop-invariant inputs) to loop-invariant values
    main: fx.Graph  # from (constants, loop-invariant values, the other inputs) to the outputs


def hoist(graph: fx.Graph, plan: Plan, invariant_inputs: Container[int]) -> Hoisted:
    nodes = [node for node in graph.nodes if node.op != "output"]
    output = next(iter(reversed(graph.nodes)))
    changes = {output: _Changes.PER_CALL}
    for node in nodes:
        if "input" in node.meta:
            changes[node] = _Changes.PER_REQUEST if node.meta["input"] in invariant_inputs else _Changes.PER_CALL
        elif is_random(node) or (node.op != "placeholder" and not calls(node, as_bytes) and plan.is_never_kept(node)):
            changes[node] = _Changes.PER_CALL
        else:
            changes[node] = max((changes[source] for source in node.all_input_nodes), default=_Changes.WITH_WEIGHTS)
    # A constant that there is no memory for is computed where it is used.
    for node in reversed(nodes):
        needed = max((changes[user] for user in node.users), default=_Changes.WITH_WEIGHTS)
        if node.op == "call_function" and changes[node] == _Changes.WITH_WEIGHTS and needed > changes[node]:
            is_free = calls(node, *VIEWS, as_bytes) and node.all_input_nodes[0].op == "placeholder"
            if not ("info" in node.meta and (is_free or plan.keep(node))):
                _demote(node, changes)

    def crossing(level: _Changes) -> list[fx.Node]:
        """The values of this level that a more frequent level uses."""
        return [node for node in nodes if changes[node] == level and any(changes[u] > level for u in node.users)]

    def body(level: _Changes) -> list[fx.Node]:
        return [node for node in nodes if changes[node] == level and node.op != "placeholder"]

    constants, invariants = crossing(_Changes.WITH_WEIGHTS), crossing(_Changes.PER_REQUEST)
    inputs = [node for node in nodes if "input" in node.meta]
    per_request = [node for node in inputs if changes[node] == _Changes.PER_REQUEST]
    others = [node for node in inputs if changes[node] == _Changes.PER_CALL]
    prologue = _extract(constants + per_request, body(_Changes.PER_REQUEST), invariants)
    main = _extract(constants + invariants + others, body(_Changes.PER_CALL), output.args[0])
    return Hoisted(constants, prologue, main)


def _demote(node: fx.Node, changes: dict[fx.Node, _Changes]) -> None:
    """Have a constant, and all that depends on it, computed as often as its users are."""
    level = max(min(changes[user] for user in node.users), _Changes.PER_REQUEST)
    if all(changes[user] != _Changes.PER_REQUEST for user in node.users):
        level = _Changes.PER_CALL  # keeping it for the request would spend the memory after all
    pending = [node]
    while pending:
        current = pending.pop()
        if changes[current] < level:
            changes[current] = level
            pending += current.users


def _extract(inputs: list[fx.Node], body: list[fx.Node], outputs: object) -> fx.Graph:
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"a{position}") for position, node in enumerate(inputs)}
    for node in body:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(fx.map_arg(tuple(outputs), copies.__getitem__))  # type: ignore[arg-type]
    return graph

"""What passes need to read and edit a graph."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

aten = torch.ops.aten


class Info(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def info(node: Any) -> Info:
    return node.meta["info"]


def calls(node: Any, *targets: Any) -> bool:
    return isinstance(node, fx.Node) and node.op == "call_function" and node.target in targets


def find(graph: fx.Graph, *targets: Any) -> list[fx.Node]:
    return [node for node in graph.nodes if calls(node, *targets)]


def arguments(node: Any) -> dict[str, Any]:
    """An ATen call's arguments by name, defaults included."""
    schema = node.target._schema.arguments
    named = {argument.name: argument.default_value for argument in schema}
    return named | {argument.name: value for argument, value in zip(schema, node.args, strict=False)} | node.kwargs


def only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def has_type(dtype: torch.dtype, *nodes: Any) -> bool:
    """Whether each node that is given holds a non-empty tensor of this type."""
    return all(node is None or (info(node).dtype == dtype and info(node).nbytes > 0) for node in nodes)


def is_float32(*nodes: Any) -> bool:
    return has_type(torch.float32, *nodes)


def insert(before: fx.Node, target: Callable[..., Any], *args: Any, like: Info, **kwargs: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta["info"] = like
    return node


def replace(old: fx.Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
    new = insert(old, target, *args, like=info(old), **kwargs)
    forward(old, new)
    return new


def forward(old: fx.Node, new: fx.Node) -> None:
    """Give `old`'s users `new` instead, and remove whatever that leaves unused."""
    old.replace_all_uses_with(new)
    discard(old)


def discard(node: fx.Node) -> None:
    if node.op == "call_function" and not node.users and not node._erased:
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        for source in inputs:
            discard(source)


def ancestors(result: fx.Node, is_allowed: Callable[[fx.Node], bool], stop_at: fx.Node | None = None) -> list[fx.Node]:
    """The nodes that a result depends on, with itself, in the graph's order. Empty if one of them isn't allowed."""
    found, pending = {result}, [result]
    while pending:
        if not is_allowed(node := pending.pop()):
            return []
        pending += (
            sources := [source for source in node.all_input_nodes if node is not stop_at and source not in found]
        )
        found.update(sources)
    return sorted(found)


def run_nodes(nodes: list[fx.Node], given: dict[fx.Node, Any]) -> Any:
    """Compute the last of these nodes, from the values that are given for some of them."""
    values, last_users = dict(given), {source: node for node in nodes for source in node.all_input_nodes}
    for node in (node for node in nodes if node not in given):
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        for source in (source for source in node.all_input_nodes if last_users[source] is node):
            del values[source]
    return values[nodes[-1]]

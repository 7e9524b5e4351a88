"""Drops operators that do nothing, and frees the graph from assumptions about strides."""

from __future__ import annotations

from torch import fx

from .nodes import arguments, aten, calls, forward, info
from .plan import Plan

_IDENTITIES = (aten.alias.default, aten.detach.default, aten.contiguous.default, aten.clone.default)
_DROPOUTS = (aten.dropout.default, aten.feature_dropout.default)
_CASTS = (aten.to.dtype, aten.type_as.default)
_RESHAPES = (aten.reshape.default, aten.expand.default, aten.slice.Tensor)
_STRIDE_READERS = (aten.as_strided.default, aten.view.dtype, aten.view_as_complex.default)


def reads_strides(graph: fx.Graph) -> bool:
    """Whether results depend on memory layout, which no pass may then change."""
    return any(calls(node, *_STRIDE_READERS) for node in graph.nodes)


def simplify(graph: fx.Graph, plan: Plan) -> None:
    for node in list(graph.nodes):
        if calls(node, aten._assert_tensor_metadata.default):
            graph.erase_node(node)
            continue
        if calls(node, aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        if _returns_its_input(node):
            forward(node, node.args[0])
    graph.eliminate_dead_code()


def _returns_its_input(node: fx.Node) -> bool:
    source = node.args[0] if node.args else None
    if not isinstance(source, fx.Node) or "info" not in node.meta or source.meta.get("info") != info(node):
        return False
    if calls(node, *_DROPOUTS):
        return not arguments(node)["train"] or arguments(node)["p"] == 0
    if calls(node, aten.mul.Tensor, aten.div.Tensor):
        return isinstance(node.args[1], (int, float)) and node.args[1] == 1
    return calls(node, *_IDENTITIES, *_CASTS, *_RESHAPES)

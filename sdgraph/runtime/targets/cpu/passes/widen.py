"""Moves a half-precision graph to float32 from its first product on, so that the C kernels can take it.

What comes before stays as written: a timestep's rounding, for one, is part of the stock result.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from sdgraph._float32 import HALF_TYPES, widen
from sdgraph.runtime.graph.nodes import Info, aten, find, info, insert
from sdgraph.runtime.graph.plan import Plan

_LAYERS = (aten.conv2d.default, aten.linear.default)
_FEWEST_MULTIPLICATIONS = 1 << 22


def widen_from_products(graph: fx.Graph, plan: Plan) -> bool:
    """Return False, and change nothing, if it is too small to gain or its weights could not be packed."""
    layers = {node for node in find(graph, *_LAYERS) if _is_half(node) and not plan.is_constant(node)}
    weights = {node.args[1] for node in layers}
    work = sum(_multiplications(node) for node in layers)
    if work < _FEWEST_MULTIPLICATIONS or not plan.has_room_for(sum(info(weight).nbytes for weight in weights)):
        return False
    were: dict[fx.Node, torch.dtype | None] = {}  # the nodes that are float32 now; None for one that gives a list
    wide: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        if node not in layers and not any(source in were for source in node.all_input_nodes):
            continue
        is_aten = node.target is operator.getitem or getattr(node.target, "namespace", "") == "aten"
        for source in node.all_input_nodes:
            if is_aten and _is_half(source):
                wide[source] = wide.get(source) or _cast(source, node, torch.float32)
                node.replace_input_with(source, wide[source])
            elif not is_aten and (dtype := were.get(source)):
                node.replace_input_with(source, _cast(source, node, dtype))
        if is_aten and ("info" not in node.meta or _is_half(node)):
            were[node] = info(node).dtype if "info" in node.meta else None
        if is_aten:
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), widen)
        if were.get(node):
            node.meta["info"] = Info(info(node).shape, torch.float32)
    return True


def _is_half(node: Any) -> bool:
    return "info" in node.meta and info(node).dtype in HALF_TYPES


def _multiplications(layer: Any) -> int:
    weight = info(layer.args[1])
    return info(layer).nbytes // 2 * (weight.nbytes // 2 // max(weight.shape[0], 1))


def _cast(source: fx.Node, before: fx.Node, dtype: torch.dtype) -> fx.Node:
    return insert(before, aten.to.dtype, source, dtype, like=Info(info(source).shape, dtype))

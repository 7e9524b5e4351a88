"""Moves a half-precision graph to float32 from its first product on, so that the C kernels can take it.

What comes before that product stays in half precision. The rounding of a timestep, for one, is part of eager's result.
"""

import math
import operator
from typing import Any

import torch
from torch import fx

from sdgraph._float32 import HALF_TYPES, widen
from sdgraph.quantized.operators import int8_linear
from sdgraph.runtime.passes.nodes import Info, aten, find, info, insert
from sdgraph.runtime.passes.plan import Plan
from sdgraph.runtime.passes.simplify import REINTERPRETATIONS

_LAYERS = (aten.conv2d.default, aten.linear.default, int8_linear)
_FEWEST_MULTIPLICATIONS = 1 << 22


def widen_from_products(graph: fx.Graph, plan: Plan) -> bool:
    """Return False, and change nothing, if the graph is too small to gain or its convolutions can't be prepacked."""
    layers = {node for node in find(graph, *_LAYERS) if _is_half(node) and not plan.is_constant(node)}
    filters = {node.args[1] for node in layers if node.target is aten.conv2d.default}
    may_prepack = plan.is_constant(*filters) and plan.has_room_for(sum(info(weight).nbytes for weight in filters))
    if sum(map(_multiplications, layers)) < _FEWEST_MULTIPLICATIONS or not may_prepack:
        return False
    old_types: dict[fx.Node, torch.dtype | None] = {}  # of the nodes that are float32 now; None if one gives a list
    wide: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        if node not in layers and not any(source in old_types for source in node.all_input_nodes):
            continue
        may_widen = node.target in (operator.getitem, int8_linear) or getattr(node.target, "namespace", "") == "aten"
        may_widen &= node.target not in REINTERPRETATIONS  # like a custom operator, these need their original type
        for source in node.all_input_nodes:
            if may_widen and _is_half(source):
                wide[source] = wide.get(source) or _cast(source, node, torch.float32)
                node.replace_input_with(source, wide[source])
            elif not may_widen and (dtype := old_types.get(source)):
                node.replace_input_with(source, _cast(source, node, dtype))
        if may_widen and ("info" not in node.meta or _is_half(node)):
            old_types[node] = info(node).dtype if "info" in node.meta else None
        if may_widen:
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), widen)
        if old_types.get(node):
            node.meta["info"] = Info(info(node).shape, torch.float32)
    return True


def _is_half(node: Any) -> bool:
    return "info" in node.meta and info(node).dtype in HALF_TYPES


def _multiplications(layer: Any) -> int:
    return math.prod(info(layer).shape) * math.prod(info(layer.args[1]).shape[1:])


def _cast(source: fx.Node, before: fx.Node, dtype: torch.dtype) -> fx.Node:
    return insert(before, aten.to.dtype, source, dtype, like=Info(info(source).shape, dtype))

"""Multiplies a float32 graph in bfloat16, for processors with a matrix unit that oneDNN drives."""

from __future__ import annotations

import torch
from torch import fx

from sdgraph.runtime.graph.nodes import Info, aten, find, info, insert, is_float32, replace
from sdgraph.runtime.graph.plan import Arithmetic, Plan

from .native_packing import SHORTEST_NARROW_SUM

BFLOAT16 = Arithmetic("bfloat16", 4e-2)


def bfloat16_products(graph: fx.Graph, plan: Plan) -> None:
    for node in find(graph, aten.conv2d.default, aten.linear.default, aten.scaled_dot_product_attention.default):
        depth = info(node.args[1]).shape[1 if node.target is aten.conv2d.default else -1]
        if depth < SHORTEST_NARROW_SUM or plan.is_constant(node) or not is_float32(node, *node.all_input_nodes):
            continue
        narrowed = {
            source: insert(node, aten.to.dtype, source, torch.bfloat16, like=_narrow(source))
            for source in node.all_input_nodes
        }
        args, kwargs = fx.map_arg((node.args, node.kwargs), narrowed.__getitem__)
        product = insert(node, node.target, *args, like=_narrow(node), **kwargs)  # type: ignore[arg-type]
        replace(node, aten.to.dtype, product, torch.float32)
        plan.arithmetic = BFLOAT16


def _narrow(node: fx.Node) -> Info:
    return Info(info(node).shape, torch.bfloat16)

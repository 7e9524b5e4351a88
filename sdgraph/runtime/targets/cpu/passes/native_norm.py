"""Runs normalisations on the C kernels. A group norm becomes its statistics, and their application."""

from __future__ import annotations

import torch
from torch import fx

from sdgraph.runtime.graph import patterns
from sdgraph.runtime.graph.nodes import Info, arguments, aten, find, info, insert, is_float32, replace
from sdgraph.runtime.graph.plan import Plan
from sdgraph.runtime.targets.cpu.kernels import operators


def native_norm(graph: fx.Graph, plan: Plan) -> None:
    for node in find(graph, aten.group_norm.default, aten.layer_norm.default):
        named = arguments(node)
        x, weight, bias = named["input"], named["weight"], named["bias"]
        if not is_float32(node, x, weight, bias):
            continue
        if node.target is aten.group_norm.default:
            batch, channels = info(x).shape[:2]
            like = Info((batch, 2, channels), torch.float32)
            affine = insert(node, operators.group_affine, x, named["num_groups"], weight, bias, named["eps"], like=like)
            norm = patterns.group_norm(node)
            replace(norm.last, operators.apply_affine, x, affine, norm.activated)
        elif len(named["normalized_shape"]) == 1:
            replace(node, operators.layer_norm, x, weight, bias, named["eps"])

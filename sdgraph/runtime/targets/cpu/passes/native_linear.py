"""Runs linear layers on the C kernel, with packed weights."""

from __future__ import annotations

import math

from torch import fx

from sdgraph.runtime.graph.nodes import arguments, aten, find, info, is_float32, replace
from sdgraph.runtime.graph.plan import Plan
from sdgraph.runtime.targets.cpu.kernels import operators

from .native_packing import SHORTEST_NARROW_SUM, packed_weight

_ROWS_TO_REPACK = 512


def _rows(node: fx.Node) -> int:
    return math.prod(info(node).shape[:-1])


def native_linear(graph: fx.Graph, plan: Plan, mixed: bool = False) -> None:
    for node in sorted(find(graph, aten.linear.default), key=_rows, reverse=True):  # best gain per byte first
        x, weight, bias = (arguments(node)[name] for name in ("input", "weight", "bias"))
        if not (is_float32(node, x, weight, bias) and plan.is_constant(weight)) or plan.is_constant(x):
            continue
        shape = info(weight).shape
        if len(shape) == 2 and (bias is None or info(bias).shape == shape[:1]):
            repack = _rows(node) >= _ROWS_TO_REPACK or plan.is_frugal
            narrow = mixed and shape[1] >= SHORTEST_NARROW_SUM
            packed_shape = operators.packed_shape(shape[0], shape[1], narrow)
            if packed := packed_weight(node, operators.pack_linear, packed_shape, plan, repack, narrow=narrow):
                replace(node, operators.linear, x, packed, bias, shape[0])

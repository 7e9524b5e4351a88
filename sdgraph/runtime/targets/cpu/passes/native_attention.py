"""Runs unmasked attention on the C kernel."""

from __future__ import annotations

from torch import fx

from sdgraph.runtime.graph.nodes import arguments, aten, find, info, is_float32, replace
from sdgraph.runtime.graph.plan import Plan, is_random
from sdgraph.runtime.targets.cpu.kernels import operators

from .native_packing import INT16, SHORTEST_NARROW_SUM

_LONGEST_NARROW_HEAD = 4096  # it is one run, whose rounding must stay within the bound on its length
_FEWEST_QUERIES = 8  # they fill the vector lanes


def native_attention(graph: fx.Graph, plan: Plan, mixed: bool = False) -> None:
    for node in find(graph, aten.scaled_dot_product_attention.default):
        named = arguments(node)
        parts = [named[name] for name in ("query", "key", "value")]
        query, key, value = (info(part).shape for part in parts)
        if named["attn_mask"] is not None or named["is_causal"] or is_random(node) or not is_float32(node, *parts):
            continue
        if len(query) == 4 and key == value and key[:2] == query[:2] and query[2] >= _FEWEST_QUERIES:
            scale = query[3] ** -0.5 if named["scale"] is None else named["scale"]
            narrow = mixed and SHORTEST_NARROW_SUM <= query[3] <= _LONGEST_NARROW_HEAD and key[2] >= SHORTEST_NARROW_SUM
            plan.arithmetic = INT16 if narrow else plan.arithmetic
            replace(node, operators.attention, *parts, scale, *[True] * narrow)

"""Runs linear layers that read the same input (Q, K and V) as one matrix product."""

from __future__ import annotations

from torch import fx

from .nodes import Info, arguments, aten, calls, discard, info, insert, replace
from .plan import Plan


def fuse_projections(graph: fx.Graph, plan: Plan) -> None:
    order = {node: position for position, node in enumerate(graph.nodes)}
    for source in list(graph.nodes):
        group = [user for user in source.users if _is_plain_projection(user, source)]
        # A long list is the text context, read by every block: fusing it would keep all results alive.
        if 2 <= len(group) <= 3:
            _fuse(sorted(group, key=order.__getitem__), source, plan)


def _is_plain_projection(node: fx.Node, source: fx.Node) -> bool:
    if not calls(node, aten.linear.default) or node.args[0] is not source:
        return False
    weight, bias = arguments(node)["weight"], arguments(node)["bias"]
    return "weight" in weight.meta and len(info(weight).shape) == 2 and (bias is None or "weight" in bias.meta)


def _fuse(group: list[fx.Node], source: fx.Node, plan: Plan) -> None:
    first = group[0]
    weights, biases = ([arguments(node)[name] for node in group] for name in ("weight", "bias"))
    if len({bias is None for bias in biases}) > 1:
        return
    widths, (shape, dtype) = [info(weight).shape[0] for weight in weights], info(weights[0])
    weight = insert(first, aten.cat.default, weights, like=Info((sum(widths), shape[1]), dtype))
    if not plan.keep(weight):
        discard(weight)
        return
    bias = biases[0] and insert(first, aten.cat.default, biases, like=Info((sum(widths),), dtype))
    result = Info((*info(first).shape[:-1], sum(widths)), info(first).dtype)
    fused = insert(first, aten.linear.default, source, weight, bias, like=result)
    start = 0
    for node, width in zip(group, widths, strict=True):
        replace(node, aten.slice.Tensor, fused, -1, start, start + width)
        start += width

"""Runs linear layers that read the same input (Q, K and V) as one matrix product."""

from collections.abc import Iterator

from torch import fx

from .nodes import Info, arguments, aten, calls, discard, info, insert, replace
from .plan import Plan

_LARGEST_JOINED_BYTES = 1 << 27  # the joined weight is a copy


def fuse_projections(graph: fx.Graph, plan: Plan) -> None:
    for source, group in _groups(graph):
        # A larger group projects the prompt for every block. Fusing that would keep all of its results alive.
        if 2 <= len(group) <= 3:
            _fuse(group, source, plan)


def fuse_time_projections(graph: fx.Graph, plan: Plan) -> None:
    """Fuse the projections of the time embedding, of which every block of a UNet has one."""
    for source, group in _groups(graph):
        is_small = sum(info(node.args[1]).nbytes for node in group) <= _LARGEST_JOINED_BYTES
        if len(group) > 3 and len(info(source).shape) == 2 and is_small:
            _fuse(group, source, plan)


def _groups(graph: fx.Graph) -> Iterator[tuple[fx.Node, list[fx.Node]]]:
    """Yield each node, with the linear layers that read it in the graph's order."""
    order = {node: position for position, node in enumerate(graph.nodes)}
    for source in order:
        projections = [user for user in source.users if _is_plain_projection(user, source)]
        yield source, sorted(projections, key=order.__getitem__)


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

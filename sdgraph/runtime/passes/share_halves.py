"""Computes once what the two halves of a doubled batch have in common.

Classifier-free guidance runs the UNet on a doubled batch, with and without the prompt. The layers before the prompt
first matters would compute the same thing twice.
"""

from typing import Any

from torch import fx

from .nodes import Info, arguments, aten, calls, info, insert
from .plan import Plan, is_random

_POINTWISE = (
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor),
    *(aten.silu.default, aten.gelu.default, aten.sin.default, aten.cos.default, aten.to.dtype),
)
_VIEWS = (aten.reshape.default, aten.permute.default, aten.transpose.int, aten.slice.Tensor, aten.unsqueeze.default)


def share_halves(graph: fx.Graph, plan: Plan) -> None:
    alike: set[fx.Node] = set()  # the nodes whose two halves are equal
    halves: dict[fx.Node, fx.Node] = {}  # for each such node that depends on `cat([x, x])`, its first half
    for node in list(graph.nodes):
        shape = info(node).shape if node.op == "call_function" and "info" in node.meta else ()
        if not shape or not shape[0] or shape[0] % 2:
            continue
        if (original := _doubled(node)) is not None:
            halves[node] = original
        elif not _repeats_one_row(node):
            batches = _batches(node)
            if not batches or not alike.issuperset(batches):
                continue
            if any(batch in halves for batch in batches):
                operands = {batch: halves.get(batch) or _cut(batch, node) for batch in batches}
                halves[node] = _on_first_half(node, operands)
        alike.add(node)
    for node, half in reversed(halves.items()):
        # If both halves of a view are still needed, it stays a view of its doubled source.
        if node.users and not calls(node, *_VIEWS) and _doubled(node) is None:
            node.replace_all_uses_with(insert(node, aten.cat.default, [half, half], like=info(node)))
        if not node.users:
            graph.erase_node(node)
    graph.eliminate_dead_code()


def _doubled(node: Any) -> fx.Node | None:
    if not calls(node, aten.cat.default) or arguments(node)["dim"] != 0:
        return None
    parts = node.args[0]
    return parts[0] if len(parts) == 2 and parts[0] is parts[1] else None


def _repeats_one_row(node: fx.Node) -> bool:
    if not calls(node, aten.expand.default):
        return False
    source = info(node.args[0]).shape
    return len(source) < len(info(node).shape) or source[0] == 1


def _batches(node: Any) -> list[fx.Node]:
    """The operands whose rows each give one row of the result; none if rows may mix."""
    shape = info(node).shape
    if calls(node, *_POINTWISE):
        shapes = {source: info(source).shape for source in node.all_input_nodes}
        return [source for source, own in shapes.items() if len(own) == len(shape) and own[0] == shape[0]]
    if calls(node, aten.cat.default):
        return list(node.args[0]) if arguments(node)["dim"] % len(shape) else []
    if calls(node, aten.scaled_dot_product_attention.default):
        parts = list(node.args[:3])
        is_plain = arguments(node)["attn_mask"] is None and not is_random(node)
        is_batched = all(len(info(part).shape) == 4 and info(part).shape[0] == shape[0] for part in parts)
        return parts if is_plain and is_batched else []
    return [node.args[0]] if _keeps_rows_apart(node) and not any(x is node.args[0] for x in node.args[1:]) else []


def _keeps_rows_apart(node: Any) -> bool:
    shape = info(node).shape
    if calls(node, aten.reshape.default):
        return info(node.args[0]).shape[:1] == shape[:1]
    if calls(node, aten.permute.default):
        return node.args[1][0] % len(shape) == 0
    if calls(node, aten.transpose.int):
        return all(axis % len(shape) for axis in node.args[1:])
    if calls(node, aten.slice.Tensor, aten.unsqueeze.default):
        return arguments(node)["dim"] % len(shape) != 0
    if calls(node, aten.layer_norm.default):
        return len(node.args[1]) < len(shape)
    if calls(node, aten.linear.default):
        return len(info(node.args[0]).shape) > 1 and len(info(node.args[1]).shape) == 2 and _has_flat_bias(node)
    return calls(node, aten.group_norm.default) or (calls(node, aten.conv2d.default) and len(shape) == 4)


def _has_flat_bias(linear: fx.Node) -> bool:
    bias = arguments(linear)["bias"]
    return bias is None or len(info(bias).shape) <= 1


def _halved(node: fx.Node) -> Info:
    shape, dtype = info(node)
    return Info((shape[0] // 2, *shape[1:]), dtype)


def _cut(node: fx.Node, before: fx.Node) -> fx.Node:
    return insert(before, aten.slice.Tensor, node, 0, 0, _halved(node).shape[0], like=_halved(node))


def _on_first_half(node: Any, halves: dict[fx.Node, fx.Node]) -> fx.Node:
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: halves.get(source, source))
    if calls(node, aten.reshape.default):
        args = (args[0], list(_halved(node).shape))
    return insert(node, node.target, *args, like=_halved(node), **kwargs)

"""Small general passes: removing operators that do nothing or are repeated, and choosing channels-last."""

import torch
from torch import fx

from .nodes import arguments, aten, calls, discard, find, forward, info, insert
from .plan import Plan, is_random

_LARGEST_SHARED_BYTES = 1 << 16  # sharing a large value would keep it alive for longer
_IDENTITIES = (aten.alias.default, aten.detach.default, aten.contiguous.default, aten.clone.default)
_DROPOUTS = (aten.dropout.default, aten.feature_dropout.default)
_CASTS = (aten.to.dtype, aten.type_as.default)
_RESHAPES = (aten.reshape.default, aten.expand.default, aten.slice.Tensor)
REINTERPRETATIONS = (aten.view.dtype, aten.view_as_complex.default)  # they need the last axis to be dense


def reads_strides(graph: fx.Graph) -> bool:
    """Whether results depend on memory layout, which no pass may then change."""
    return bool(find(graph, aten.as_strided.default))


def simplify(graph: fx.Graph, plan: Plan) -> None:
    """Also turn each `view` into a `reshape`, so that later passes are free to change strides."""
    for node in list(graph.nodes):
        if calls(node, aten._assert_tensor_metadata.default):
            graph.erase_node(node)
            continue
        if calls(node, aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        if returns_its_input(node):
            forward(node, node.args[0])
    graph.eliminate_dead_code()


def returns_its_input(node: fx.Node) -> bool:
    source = node.args[0] if node.args else None
    if not isinstance(source, fx.Node) or "info" not in node.meta or source.meta.get("info") != info(node):
        return False
    if calls(node, *_DROPOUTS):
        return not arguments(node)["train"] or arguments(node)["p"] == 0
    if calls(node, aten.mul.Tensor, aten.div.Tensor):
        return isinstance(node.args[1], (int, float)) and node.args[1] == 1
    return calls(node, *_IDENTITIES, *_CASTS, *_RESHAPES)


def make_reinterpretations_safe(graph: fx.Graph, plan: Plan) -> None:
    """Run this after the other passes. They may have changed the strides of a tensor that is viewed as another type."""
    for node in find(graph, *REINTERPRETATIONS):
        node.update_arg(0, insert(node, aten.contiguous.default, node.args[0], like=info(node.args[0])))


def deduplicate(graph: fx.Graph, plan: Plan) -> None:
    """Compute a repeated expression once, such as the SiLU of the time embedding in every block."""
    seen: dict[str, fx.Node] = {}
    for node in list(graph.nodes):
        if node.op == "call_function" and "info" in node.meta and info(node).nbytes <= _LARGEST_SHARED_BYTES:
            first = node if is_random(node) else seen.setdefault(repr((node.target, node.args, node.kwargs)), node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def channels_last(graph: fx.Graph, plan: Plan) -> None:
    """Keep convolution weights channels-last. The activations then follow them."""
    for conv in find(graph, aten.conv2d.default):
        weight = conv.args[1]
        if not plan.is_constant(weight) or len(info(conv).shape) != 4:
            continue
        laid_out = insert(conv, aten.contiguous.default, weight, like=info(weight), memory_format=torch.channels_last)
        if plan.keep(laid_out):
            conv.update_arg(1, laid_out)
        else:
            discard(laid_out)

"""Folds the small operators round a native convolution or linear layer into it, saving a trip to memory each."""

from __future__ import annotations

import operator
from typing import Any

from torch import fx

from sdgraph.runtime.graph.nodes import arguments, aten, calls, discard, find, info, is_float32, only_user, replace
from sdgraph.runtime.graph.plan import Plan
from sdgraph.runtime.targets.cpu.kernels import operators

_CONVS = (operators.winograd_conv, operators.patch_conv)


def native_fusion(graph: fx.Graph, plan: Plan) -> None:
    for conv in find(graph, *_CONVS):
        _absorb_input(conv)
    for product in find(graph, aten.mul.Tensor):
        _absorb_gate(product)
    for total in find(graph, aten.add.Tensor):
        _absorb_sum(total)


def _absorb_input(conv: fx.Node) -> None:
    source: Any = conv.args[0]
    if calls(source, aten.upsample_nearest2d.vec) and only_user(source) and _doubles(source):
        conv.update_kwarg("doubled", True)
        source = _bypass(conv, source)
    # Patches would compute the activation once per tap.
    is_read_few_times = conv.target is operators.winograd_conv or conv.args[4][0] == 1  # type: ignore[index]
    if calls(source, operators.apply_affine) and only_user(source) and is_read_few_times:
        conv.update_kwarg("affine", source.args[1])
        conv.update_kwarg("activated", source.args[2])
        _bypass(conv, source)


def _bypass(conv: fx.Node, source: Any) -> Any:
    conv.update_arg(0, source.args[0])
    discard(source)
    return conv.args[0]


def _doubles(upsample: Any) -> bool:
    factors = arguments(upsample)["scale_factors"]
    doubled = tuple(2 * side for side in info(upsample.args[0]).shape[2:])
    return info(upsample).shape[2:] == doubled and (factors is None or set(factors) == {2})


def _absorb_gate(product: fx.Node) -> None:
    """GEGLU: `first, second = linear(x).chunk(2, -1); first * gelu(second)`."""
    first: Any
    gelu: Any
    first, gelu = product.args
    if not (calls(gelu, aten.gelu.default) and arguments(gelu)["approximate"] == "none"):
        return
    second = gelu.args[0]
    if not all(calls(half, operator.getitem) and only_user(half) for half in (first, second)) or not only_user(gelu):
        return
    chunk = first.args[0]
    if (first.args[1], *second.args) != (0, chunk, 1) or not calls(chunk, aten.chunk.default):
        return
    layer, shape = chunk.args[0], info(product).shape
    is_whole = calls(layer, operators.linear) and only_user(layer) and len(chunk.users) == 2 and not layer.kwargs
    if is_whole and info(layer).shape == (*shape[:-1], 2 * shape[-1]) and shape[-1] % operators.panel() == 0:
        replace(product, operators.linear, *layer.args[:3], shape[-1], gated=True)


def _absorb_sum(total: fx.Node) -> None:
    sides: list[Any] = list(total.args[:2])
    if arguments(total)["alpha"] != 1 or not all(isinstance(side, fx.Node) for side in sides) or sides[0] is sides[1]:
        return
    for layer, other in (sides, sides[::-1]):
        if not (calls(layer, *_CONVS, operators.linear) and only_user(layer) and "info" in other.meta):
            continue
        shape, role = info(layer).shape, None
        if info(other).shape == shape:
            role = "residual"
        elif layer.target is operators.winograd_conv and info(other).shape == (*shape[:2], 1, 1):
            role = "sample_bias"  # the time embedding
        if role and role not in layer.kwargs and is_float32(other):
            replace(total, layer.target, *layer.args, **layer.kwargs, **{role: other})
            return

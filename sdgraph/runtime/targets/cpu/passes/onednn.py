"""Packs convolution and linear weights for oneDNN once, instead of on every call."""

import math

import torch
from torch import Tensor, fx

from sdgraph.runtime.passes.nodes import arguments, aten, discard, find, has_type, info, insert, replace
from sdgraph.runtime.passes.plan import Plan

_FEWEST_ROWS = 16  # below this the plain matrix-vector product is as fast


def available() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_convolution_pointwise")


def pack_conv(weight: Tensor, input_shape: tuple[int, ...], *geometry: object) -> Tensor:
    """oneDNN's layout depends on the input's size; given another, it repacks on every call, very slowly."""
    weight = weight.contiguous(memory_format=torch.channels_last)
    return torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, list(input_shape))


def packed_conv(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: object) -> Tensor:
    x = x.contiguous(memory_format=torch.channels_last)
    return torch.ops.mkldnn._convolution_pointwise(x, weight, bias, *geometry, "none", [], "")


def pack_linear(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 1024)


def packed_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def onednn(graph: fx.Graph, plan: Plan, dtype: torch.dtype = torch.float32) -> None:
    """Rewrite the layers whose tensors all have this type."""
    for node in find(graph, aten.conv2d.default, aten.linear.default):
        named = arguments(node)
        x, weight, bias = named["input"], named["weight"], named["bias"]
        if not (has_type(dtype, node, x, weight, bias) and plan.is_constant(weight)) or plan.is_constant(x):
            continue
        geometry: list[object] = []
        if node.target is aten.conv2d.default and len(info(x).shape) == 4:
            geometry = [*((list(named[name]) * 2)[:2] for name in ("padding", "stride", "dilation")), named["groups"]]
        elif len(info(weight).shape) != 2 or math.prod(info(x).shape[:-1]) < _FEWEST_ROWS:
            continue
        sizes = [info(x).shape, *geometry] if geometry else []
        packed = insert(node, pack_conv if geometry else pack_linear, weight, *sizes, like=info(weight))
        if plan.keep(packed):
            replace(node, packed_conv if geometry else packed_linear, x, packed, bias, *geometry)
        else:
            discard(packed)

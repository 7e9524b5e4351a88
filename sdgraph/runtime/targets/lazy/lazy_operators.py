"""Rewrites what PyTorch's lazy-tensor device can't trace, so that a call stays one graph."""

import math

import torch
from torch import Tensor, fx

from sdgraph.runtime.passes.nodes import Info, arguments, aten, find, info, insert, replace
from sdgraph.runtime.passes.plan import Plan, is_random


def sine(x: Tensor) -> Tensor:
    # Subtracting pi/2 would round large angles; subtracting 1 is exact.
    return (torch.cos(x - 1) - torch.cos(x) * math.cos(1)) / math.sin(1)


def plain_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    scores = (query * scale) @ key.transpose(-1, -2)
    return torch.softmax(scores if bias is None else scores + bias, -1) @ value


def causal_bias(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    return torch.full((rows, columns), -math.inf, dtype=dtype).triu(1)


def mask_to_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return mask.to(dtype).log()


def lazy_operators(graph: fx.Graph, plan: Plan) -> None:
    for node in find(graph, aten.sin.default):
        replace(node, sine, node.args[0])
    for node in find(graph, aten.chunk.default, aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int):
        _take_pieces_singly(node)
    for node in find(graph, aten.scaled_dot_product_attention.default):
        _write_out_attention(node)


def _take_pieces_singly(node: fx.Node) -> None:
    source, named = node.args[0], arguments(node)
    dim, length = named["dim"], info(source).shape[named["dim"]]
    step = named.get("split_size") or math.ceil(length / named.get("chunks", 1))
    for piece in list(node.users):
        index = int(piece.args[1])  # type: ignore[arg-type]
        if node.target is aten.unbind.int:
            replace(piece, aten.select.int, source, dim, index)
        else:
            start = sum(named["split_sizes"][:index]) if "split_sizes" in named else index * step
            replace(piece, aten.slice.Tensor, source, dim, start, start + info(piece).shape[dim])


def _write_out_attention(node: fx.Node) -> None:
    named = arguments(node)
    if is_random(node) or named.get("enable_gqa"):
        return
    (query_shape, dtype), bias = info(named["query"]), named["attn_mask"]
    if named["is_causal"]:
        shape = (query_shape[-2], info(named["key"]).shape[-2])
        bias = insert(node, causal_bias, *shape, dtype, like=Info(shape, dtype))
    elif bias is not None and info(bias).dtype == torch.bool:
        bias = insert(node, mask_to_bias, bias, dtype, like=Info(info(bias).shape, dtype))
    scale = query_shape[-1] ** -0.5 if named["scale"] is None else named["scale"]
    replace(node, plain_attention, named["query"], named["key"], named["value"], bias, scale)

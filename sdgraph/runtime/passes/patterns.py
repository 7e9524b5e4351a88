"""Sequences of operators that a device may have one kernel for."""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from .nodes import ancestors, arguments, aten, calls, info, only_user, run_nodes

_RESHAPES = (aten.reshape.default, aten.flatten.using_ints, aten.unflatten.int)
_MOVES = (*_RESHAPES, aten.slice.Tensor, aten.select.int, aten.unbind.int, aten.chunk.default, operator.getitem)


class GroupNorm(NamedTuple):
    x: fx.Node
    groups: int
    weight: fx.Node | None
    bias: fx.Node | None
    epsilon: float
    activated: bool
    last: fx.Node  # the norm, or its SiLU


def group_norm(node: fx.Node) -> GroupNorm:
    named, user = arguments(node), only_user(node)
    last = user if user and calls(user, aten.silu.default) else node
    x, groups, weight, bias, epsilon = (named[name] for name in ("input", "num_groups", "weight", "bias", "eps"))
    return GroupNorm(x, groups, weight, bias, epsilon, last is not node, last)


def geglu_input(product: fx.Node) -> Any:
    """The `x` of `first, second = x.chunk(2, -1); first * gelu(second)`, or None."""
    first: Any
    gelu: Any
    first, gelu = product.args
    if not (calls(gelu, aten.gelu.default) and arguments(gelu)["approximate"] == "none"):
        return None
    second = gelu.args[0]
    if not all(calls(half, operator.getitem) and only_user(half) for half in (first, second)) or not only_user(gelu):
        return None
    chunk = first.args[0]
    if (first.args[1], *second.args) != (0, chunk, 1) or not calls(chunk, aten.chunk.default):
        return None
    x, shape = chunk.args[0], info(product).shape
    is_halved = chunk.args[1] == len(chunk.users) == 2 and info(x).shape == (*shape[:-1], 2 * shape[-1])
    return x if is_halved else None


def terms(total: fx.Node) -> list[fx.Node]:
    """Return the two tensors that a node adds, or nothing if it is no plain sum."""
    if not calls(total, aten.add.Tensor) or arguments(total)["alpha"] != 1:
        return []
    sides = [side for side in total.args[:2] if isinstance(side, fx.Node) and "info" in side.meta]
    return sides if len(set(sides)) == 2 else []


def role_of_term(layer: fx.Node, term: fx.Node) -> str | None:
    """Classify a tensor that is added to a layer's output: a residual, or a per-sample bias (the time embedding)."""
    shape, dtype = info(layer)
    if info(term) == (shape, dtype):
        return "residual"
    return "sample_bias" if len(shape) == 4 and info(term) == ((*shape[:2], 1, 1), dtype) else None


def activation(node: Any) -> str:
    """Name the node's activation function, or return an empty string."""
    if calls(node, aten.gelu.default):
        return "gelu" if arguments(node)["approximate"] == "none" else "gelu_tanh"
    return "silu" if calls(node, aten.silu.default) else ""


class RowNorm(NamedTuple):
    x: fx.Node
    is_centred: bool  # a layer norm subtracts the mean, and an RMS norm doesn't
    epsilon: float
    weight: fx.Node | None = None
    bias: fx.Node | None = None


def row_norm(node: Any) -> RowNorm | None:
    """Match a norm over the last axis, or an RMS norm that is written as `x * rsqrt(x.pow(2).mean(-1) + eps)`."""
    if calls(node, aten.layer_norm.default, aten.rms_norm.default):
        named, is_centred = arguments(node), node.target is aten.layer_norm.default
        if len(named["normalized_shape"]) != 1 or named["eps"] is None:
            return None
        return RowNorm(named["input"], is_centred, named["eps"], named["weight"], named.get("bias"))
    if not (calls(node, aten.mul.Tensor) and calls(inverse := node.args[1], aten.rsqrt.default)):
        return None
    total = inverse.args[0]
    if not (calls(total, aten.add.Tensor) and not total.kwargs and isinstance(total.args[1], float)):
        return None
    mean, x = total.args[0], node.args[0]
    if not calls(mean, aten.mean.dim) or list(mean.args[1] or ()) not in ([-1], [len(info(x).shape) - 1]):
        return None
    is_square = calls(mean.args[0], aten.pow.Tensor_Scalar) and mean.args[0].args == (x, 2)
    return RowNorm(x, False, total.args[1]) if is_square and arguments(mean)["keepdim"] else None


class PairRotation(NamedTuple):
    x: fx.Node
    is_interleaved: bool  # a value's partner is its neighbour, and not the value at its place in the other half


def rotate_half(node: Any) -> PairRotation | None:
    """Match the step of RoPE that turns each pair (a, b) into (-b, a).

    Models spell that in many ways. So the nodes that only move and negate values are run on random ones.
    """
    joined = node.args[0] if calls(node, *_MOVES) and calls(node.args[0], aten.stack.default) else node
    if not calls(joined, aten.stack.default, aten.cat.default) or not calls(joined.args[0][0], aten.neg.default):
        return None
    x = joined.args[0][0].args[0]
    while calls(x, *_MOVES) and x.meta.get("info") != info(node):
        x = x.args[0]
    nodes = ancestors(node, lambda one: one in (x, joined) or calls(one, aten.neg.default, *_MOVES), stop_at=x)
    if not nodes or x.meta.get("info") != info(node):
        return None
    values = torch.rand(info(x).shape, generator=torch.Generator().manual_seed(0))
    turned, half = run_nodes(nodes, {x: values}), values.shape[-1] // 2
    if torch.equal(turned[..., 0::2], -values[..., 1::2]) and torch.equal(turned[..., 1::2], values[..., 0::2]):
        return PairRotation(x, True)
    return (
        PairRotation(x, False)
        if torch.equal(turned, torch.cat([-values[..., half:], values[..., :half]], -1))
        else None
    )


def complex_product(node: Any) -> tuple[fx.Node, fx.Node] | None:
    """Match RoPE in complex numbers: `view_as_real(view_as_complex(pairs of x) * factors).flatten(-2)`."""
    if not (calls(node, *_RESHAPES) and calls(real := node.args[0], aten.view_as_real.default)):
        return None
    if not (calls(product := real.args[0], aten.mul.Tensor) and calls(product.args[0], aten.view_as_complex.default)):
        return None
    pairs, factors = product.args[0].args[0], product.args[1]
    if not (calls(pairs, *_RESHAPES) and isinstance(factors, fx.Node) and info(pairs.args[0]) == info(node)):
        return None
    shape = info(node).shape
    is_paired = info(pairs).shape == info(real).shape == (*shape[:-1], shape[-1] // 2, 2)
    has_all_factors = info(factors).dtype == torch.complex64 and info(factors).shape[-1:] == (shape[-1] // 2,)
    return (pairs.args[0], factors) if is_paired and has_all_factors else None

"""Sequences of operators that a device may have one kernel for."""

import operator
from typing import Any, NamedTuple

from torch import fx

from .nodes import arguments, aten, calls, info, only_user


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

"""Decides, for the native passes, whether a layer gets a packed weight."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, fx

from sdgraph.runtime.graph.nodes import Info, discard, insert
from sdgraph.runtime.graph.plan import Plan


def packed_weight(
    layer: fx.Node,
    pack: Callable[..., Tensor],
    shape: tuple[int, ...],
    plan: Plan,
    worth_repacking: bool,
    *options: int,
) -> fx.Node | None:
    """Where memory is short, a layer with enough work still gains from packing its weight on every call."""
    packed = insert(layer, pack, layer.args[1], *options, like=Info(shape, torch.float32))
    if plan.keep(packed) or worth_repacking:
        return packed
    discard(packed)
    return None

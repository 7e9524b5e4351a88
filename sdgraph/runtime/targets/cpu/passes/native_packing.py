"""Decides, for the native passes, whether a layer gets a packed weight."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from sdgraph._float32 import HALF_TYPES
from sdgraph.runtime.graph.nodes import Info, aten, calls, discard, info, insert
from sdgraph.runtime.graph.plan import Arithmetic, Plan

INT16 = Arithmetic("int16", 5e-3)
SHORTEST_NARROW_SUM = 32  # in a shorter one, converting costs what is saved


def packed_weight(
    layer: fx.Node,
    pack: Callable[..., Tensor],
    shape: tuple[int, ...],
    plan: Plan,
    worth_repacking: bool,
    *options: int,
    narrow: bool,
) -> fx.Node | None:
    """Where memory is short, a layer with enough work still gains from packing its weight on every call."""
    weight: Any = layer.args[1]
    if calls(weight, aten.to.dtype) and info(weight.args[0]).dtype in HALF_TYPES:
        weight = weight.args[0]  # packing widens it, and then no float32 copy is kept
    like = Info(shape, torch.int32 if narrow else torch.float32)
    packed = insert(layer, pack, weight, *options, *[True] * narrow, like=like)
    if plan.keep(packed) or worth_repacking:
        plan.arithmetic = INT16 if narrow else plan.arithmetic
        return packed
    discard(packed)
    return None

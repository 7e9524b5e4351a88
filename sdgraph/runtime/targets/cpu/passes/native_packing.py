"""Decides, for the native passes, whether a layer gets a packed weight."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from sdgraph._float32 import HALF_TYPES
from sdgraph.runtime.graph.nodes import Info, aten, calls, discard, info, insert
from sdgraph.runtime.graph.plan import Arithmetic, Plan
from sdgraph.runtime.targets.cpu.kernels import operators

INT16 = Arithmetic("int16", 5e-3)
INT8 = Arithmetic("int8", 8e-2)
_SHORTEST_NARROW_SUM = 32  # in a shorter one, converting costs what is saved


def bits_for(depth: int, wanted: int) -> int:
    return wanted if depth >= _SHORTEST_NARROW_SUM else 32


def declare(plan: Plan, bits: int) -> None:
    if bits < 32 and plan.arithmetic is not INT8:
        plan.arithmetic = INT8 if bits == 8 else INT16


def packed_weight(
    layer: fx.Node,
    pack: Callable[..., Tensor],
    shape: tuple[int, ...],
    plan: Plan,
    worth_repacking: bool,
    *options: int,
    bits: int,
) -> fx.Node | None:
    """Where memory is short, a layer with enough work still gains from packing its weight on every call."""
    weight: Any = layer.args[1]
    if calls(weight, aten.to.dtype) and info(weight.args[0]).dtype in HALF_TYPES:
        weight = weight.args[0]  # packing widens it, and then no float32 copy is kept
    like = Info(shape, operators.PACKED_TYPES[bits])
    packed = insert(layer, pack, weight, *options, bits, like=like)
    if plan.keep(packed) or worth_repacking:
        declare(plan, bits)
        return packed
    discard(packed)
    return None

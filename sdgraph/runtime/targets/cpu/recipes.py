"""Which passes a graph gets on this processor, for exact products and for 16-bit ones."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import fx

from sdgraph._float32 import HALF_TYPES
from sdgraph.runtime.graph.channels_last import channels_last
from sdgraph.runtime.graph.nodes import info
from sdgraph.runtime.graph.plan import Pass, Plan
from sdgraph.runtime.graph.simplify import simplify

from .kernels import calibration, library, operators
from .passes import onednn
from .passes.native_attention import native_attention
from .passes.native_conv import patch_conv, winograd
from .passes.native_fusion import native_fusion
from .passes.native_linear import native_linear
from .passes.native_norm import native_norm
from .passes.native_packing import INT16
from .passes.widen import widen_from_products


def exact_passes() -> list[Pass]:
    kernels = _kernels()
    speed = calibration.relative_speed(kernels) if kernels else 0
    if speed < calibration.PAYS_WITH_WINOGRAD:
        return [onednn.onednn, channels_last] if onednn.available() else [channels_last]
    products: list[Pass] = [native_linear, patch_conv, native_attention] if speed >= calibration.PAYS_AS_IS else []
    return [winograd, *products, native_norm, native_fusion, channels_last]


def narrow_products(dtype: torch.dtype, is_mixed: bool) -> str | None:
    """The arithmetic that tensors of this type are multiplied in, if it is not their own."""
    if dtype not in HALF_TYPES and not (is_mixed and dtype == torch.float32):
        return None
    kernels = _kernels()
    if not (kernels and kernels.multiplies_pairs()):
        return None
    return None if dtype == torch.bfloat16 and calibration.bfloat16_wins(kernels) else INT16.name


def narrow_passes(is_mixed: bool) -> list[Pass]:
    """A half-precision graph gets 16-bit products anyway; a float32 one only if it is mixed."""

    def rewrite(graph: fx.Graph, plan: Plan) -> None:
        passes, dtypes = exact_passes(), {info(node).dtype for node in graph.nodes if "info" in node.meta}
        dtype = next((half for half in reversed(HALF_TYPES) if half in dtypes), torch.float32)
        if narrow_products(dtype, is_mixed) and (widen_from_products(graph, plan) or is_mixed):
            layers = (winograd, native_linear, patch_conv, native_attention)
            narrow = [functools.partial(layer, mixed=True) for layer in layers]
            passes = [simplify, *narrow, native_norm, native_fusion, channels_last]
        for step in passes:
            plan.survey(graph)
            step(graph, plan)

    return [rewrite]


def _kernels() -> Any:
    if kernels := library.load():
        operators.use(kernels)
    return kernels

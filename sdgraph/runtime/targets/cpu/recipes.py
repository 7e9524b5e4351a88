"""Which passes a graph gets on this processor, for exact products and for 16-bit ones."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import fx

from sdgraph.runtime.graph.channels_last import channels_last
from sdgraph.runtime.graph.plan import Pass, Plan
from sdgraph.runtime.graph.simplify import simplify

from .kernels import calibration, library, operators
from .passes import onednn
from .passes.bfloat16_products import BFLOAT16, bfloat16_products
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


def fastest_products() -> str | None:
    """The 16-bit type that multiplies fastest here, if any beats float32."""
    kernels = _kernels()
    if calibration.bfloat16_wins(kernels):
        return BFLOAT16.name
    return INT16.name if kernels and kernels.multiplies_pairs() else None


def narrow_passes(is_mixed: bool) -> list[Pass]:
    """A half-precision graph gets 16-bit products anyway; a float32 one only if it is mixed."""

    def rewrite(graph: fx.Graph, plan: Plan) -> None:
        passes, products = exact_passes(), fastest_products()
        if products == INT16.name and (widen_from_products(graph, plan) or is_mixed):
            layers = (winograd, native_linear, patch_conv, native_attention)
            narrow = [functools.partial(layer, mixed=True) for layer in layers]
            passes = [simplify, *narrow, native_norm, native_fusion, channels_last]
        elif products == BFLOAT16.name and is_mixed:
            passes = [bfloat16_products, functools.partial(onednn.onednn, dtype=torch.bfloat16), *passes]
        for step in passes:
            plan.survey(graph)
            step(graph, plan)

    return [rewrite]


def _kernels() -> Any:
    if kernels := library.load():
        operators.use(kernels)
    return kernels

"""Runs attention through Gaudi's FusedSDPA kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from ..nodes import arguments, aten, find, info, replace
from .plan import Pass, Plan, is_random


def gaudi_attention(kernel: Any, softmax_mode: str) -> Pass:
    def fused_attention(query: Tensor, key: Tensor, value: Tensor, *options: object) -> Tensor:
        return kernel.apply(query, key, value, *options)

    def rewrite(graph: fx.Graph, plan: Plan) -> None:
        for node in find(graph, aten.scaled_dot_product_attention.default):
            named = arguments(node)
            tensors, mask = [named[name] for name in ("query", "key", "value")], named["attn_mask"]
            dtype = info(node).dtype
            if is_random(node) or named.get("enable_gqa") or plan.is_constant(node):
                continue
            if any(len(info(t).shape) != 4 or info(t).dtype != dtype for t in (*tensors, mask) if t is not None):
                continue
            mode = softmax_mode if dtype == torch.bfloat16 else "None"  # the fast softmax takes only bfloat16
            replace(node, fused_attention, *tensors, mask, 0.0, named["is_causal"], named["scale"], mode)

    return rewrite

"""Keeps convolution weights channels-last; the activations follow them."""

from __future__ import annotations

import torch
from torch import fx

from .nodes import aten, discard, find, info, insert
from .plan import Plan


def channels_last(graph: fx.Graph, plan: Plan) -> None:
    for conv in find(graph, aten.conv2d.default):
        weight = conv.args[1]
        if not plan.is_constant(weight) or len(info(conv).shape) != 4:
            continue
        laid_out = insert(conv, aten.contiguous.default, weight, like=info(weight), memory_format=torch.channels_last)
        if plan.keep(laid_out):
            conv.update_arg(1, laid_out)
        else:
            discard(laid_out)

"""Adds a LoRA's change to the output of a layer whose weight is quantised, since merging would round it away."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .lora_math import Update, kronecker_factors, take_rows


class _SidePath(nn.Module):
    """One `Update`, as two matrices that hold its strength. A new strength only changes their values."""

    first: Tensor
    second: Tensor | None

    def __init__(self, update: Update, weight: Any) -> None:
        super().__init__()
        parts = {role: part.float() for role, part in update.parts.items()}
        factor, roles = update.strength * update.scale, parts.keys() - {"alpha"}
        self.rows = update.rows
        self.is_kronecker = all(role.startswith("lokr_") for role in roles)
        if self.is_kronecker:
            first, second = kronecker_factors(parts)
        elif roles == {"up", "down"}:
            first, second = parts["down"].flatten(1), parts["up"].flatten(1)
        else:  # LoHa, DoRA and a full difference have no small form
            first, second, factor, self.rows = (
                update.change(weight.dequantize().cpu().float()),
                None,
                1,
                ((0, len(weight)),),
            )
        like = {"device": weight.device, "dtype": weight.dtype}
        self.register_buffer("first", (first * factor).to(**like), persistent=False)
        self.register_buffer("second", None if second is None else second.to(**like, copy=True), persistent=False)

    @property
    def form(self) -> object:
        return self.is_kronecker, self.rows, [buffer.shape for buffer in self.buffers()]

    def forward(self, x: Tensor) -> Tensor:
        if self.is_kronecker and self.second is not None:
            squares = x.unflatten(-1, (self.first.shape[1], -1))
            y = torch.matmul(self.first, functional.linear(squares, self.second)).flatten(-2)
        else:
            y = functional.linear(x, self.first)
            y = y if self.second is None else functional.linear(y, self.second)
        return take_rows(y, self.rows, -1)


class LinearWithSidePaths(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        output = super().forward(input)
        for path in self._modules.get("side_paths") or ():  # type: ignore[union-attr]
            output = output + path(input)
        return output


def takes_side_paths(layer: nn.Module) -> bool:
    return type(layer) in (nn.Linear, LinearWithSidePaths)


def set_side_paths(layer: Any, updates: Sequence[Update]) -> None:
    """Make these the layer's only updates. If they have the shapes of the present ones, its graphs stay valid."""
    new, old = [_SidePath(update, layer.weight) for update in updates], list(getattr(layer, "side_paths", None) or ())
    if [path.form for path in new] == [path.form for path in old]:
        for kept, path in zip(old, new, strict=True):
            for buffer, values in zip(kept.buffers(), path.buffers(), strict=True):
                buffer.copy_(values)
    else:
        layer.side_paths = nn.ModuleList(new) if new else None
    layer.__class__ = LinearWithSidePaths if new else nn.Linear

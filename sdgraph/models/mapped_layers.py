"""Large layers whose weights stay in the mapped file, in the file's type, and take memory only while they are read."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from sdgraph._float32 import HALF_TYPES, is_only_stored, mark_as_only_stored
from sdgraph.runtime.weights.weight import release_pages

_FEWEST_VALUES = 1 << 20


class MappedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        result = nn.functional.linear(input, self.weight.to(input.dtype), self.bias)
        release_pages(self.weight)
        return result


class MappedConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        result = self._conv_forward(input, self.weight.to(input.dtype), self.bias)
        release_pages(self.weight)
        return result


_MAPPED = {nn.Linear: MappedLinear, nn.Conv2d: MappedConv2d}


def keep_mapped(module: nn.Module, state: dict[str, Tensor]) -> None:
    """Make a float32 module's large layers use their memory-mapped weights uncast, and remove those from `state`."""
    for name, layer in module.named_modules():
        weight = state.get(key := f"{name}.weight")
        if type(layer) not in _MAPPED or weight is None or weight.numel() < _FEWEST_VALUES:
            continue
        if weight.dtype in (torch.float32, *HALF_TYPES):
            layer.__class__ = _MAPPED[type(layer)]
            layer.weight = nn.Parameter(state.pop(key).contiguous(), requires_grad=False)
            mark_as_only_stored(layer.weight)


def widen_before_edit(weight: Tensor) -> None:
    """Convert a mapped half-precision weight to float32, so that an edit to it isn't rounded."""
    if is_only_stored(weight) and weight.dtype in HALF_TYPES:
        weight.data = weight.float()

"""Writes LoRAs' updates into the weights in place, so that captured graphs keep their shapes and addresses."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from sdgraph._errors import InputError
from sdgraph.quantized.formats import HALF_FORMATS
from sdgraph.quantized.tensor import QuantizedWeight
from sdgraph.runtime.guards.subclasses import is_plain_tensor

from .lora_math import Update
from .lora_side_paths import set_side_paths, takes_side_paths
from .mapped_layers import widen_before_edit

# A module and the name of its parameter. The parameter object itself may be replaced by a move to another device.
Target = tuple[nn.Module, str]
Updates = dict[Target, list[Update]]


class MergedWeights:
    def __init__(self) -> None:
        self._originals: dict[Target, Tensor] = {}  # on the host, for every weight that may have been written to
        self._with_side_paths: set[Target] = set()  # quantised weights, which are never written to
        self._written: Updates = {}  # only the weights whose write is known to have finished

    @torch.inference_mode(False)
    @torch.no_grad()
    def write(self, updates: Updates) -> None:
        """Make these the only updates. The result is right even if an earlier call was interrupted at any point."""
        for target in updates:
            module, name = target
            if isinstance(stored := module.get_parameter(name), QuantizedWeight) and takes_side_paths(module):
                self._with_side_paths.add(target)
            elif isinstance(stored, QuantizedWeight) and stored.format in HALF_FORMATS.values():
                setattr(module, name, nn.Parameter(stored.dequantize(), requires_grad=False))
            elif _is_quantized(stored):
                raise InputError("this kind of LoRA must be merged, which would round it into the quantised weights")
        for target in self._with_side_paths:
            if (wanted := updates.get(target)) is not self._written.pop(target, ()):
                set_side_paths(target[0], wanted or ())
            self._written |= {target: wanted} if wanted else {}
        updates = {target: wanted for target, wanted in updates.items() if target not in self._with_side_paths}
        for target in dict.fromkeys([*updates, *self._originals]):
            wanted, weight = updates.get(target), target[0].get_parameter(target[1])
            if wanted and self._written.get(target) is wanted:
                continue
            if target not in self._originals:
                widen_before_edit(weight)
                self._originals[target] = weight.detach().to("cpu", copy=True)
            self._written.pop(target, None)
            if wanted:
                original = self._originals[target].float()
                weight.copy_(sum((update.change(original) for update in wanted), original))
                self._written[target] = wanted
            else:
                weight.copy_(self._originals[target])
                del self._originals[target]

    def snapshot(self) -> Callable[[], None]:
        """Return a function that brings back the present updates, without reading any file."""
        return functools.partial(self.write, dict(self._written))

    def forget(self) -> None:
        """Call this when the weights are replaced, since the kept originals then belong to the old ones."""
        self._written.clear()
        self._originals.clear()


def _is_quantized(weight: Tensor) -> bool:
    return weight.element_size() == 1 or not is_plain_tensor(weight)

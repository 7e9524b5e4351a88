"""A wrapped module or function, with the state that all of its input shapes share."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from sdgraph.runtime.weights.ledger import Ledger
from sdgraph.runtime.weights.packed import PackedWeights
from sdgraph.runtime.weights.watch import Watch

from .device import Device

# From a call's arguments to host arguments of the same form: those to check on, then variants of them.
Probes = Callable[..., list[tuple[Any, ...]]]

_serials = itertools.count()


class Source:
    def __init__(
        self,
        target: Callable[..., Any],
        name: str,
        device: Device,
        ledger: Ledger,
        held: int,
        pack: bool,
        probes: Probes | None,
    ) -> None:
        self.target, self.name, self.device = target, name, device
        self.serial = next(_serials)
        self.held = held  # leading arguments that stay the same over many calls
        self.pack = pack  # False where a second copy of the weights would buy too little
        self.probes = probes
        self.watch = Watch(target, None if device.has_addresses else device.torch_device.type)
        self.packed = PackedWeights(ledger, device.refreshed)
        self._host_weights: list[Tensor] | None = None

    @property
    def weights(self) -> list[Tensor]:
        return self.watch.scan.tensors

    def forget_values(self) -> None:
        self._host_weights = None
        self.packed.mark_stale()

    def traced_weights(self) -> list[Tensor]:
        """The tensors that a trace's weight inputs refer to."""
        return self._weights_on_host() if self.device.weights_on_host else self.weights

    def blank_weights(self) -> list[Tensor]:
        """Host tensors shaped like the weights, to trace with. Their memory is never touched, and so costs nothing."""
        return [w if w.is_cpu else _standing_for(w, torch.empty(w.shape, dtype=w.dtype)) for w in self.weights]

    def on_host(self) -> AbstractContextManager[None]:
        """For the duration, the target computes with CPU copies of its weights."""
        return self.using(self._weights_on_host())

    def using(self, others: list[Tensor]) -> AbstractContextManager[None]:
        """For the duration, the target has these in place of its weights."""
        pairs = zip(self.weights, others, strict=True)
        stand_ins = {id(weight): other for weight, other in pairs if other is not weight}
        return self.watch.replaced(stand_ins) if stand_ins else nullcontext()

    def _weights_on_host(self) -> list[Tensor]:
        if self._host_weights is None:
            self._host_weights = [w if w.is_cpu else _standing_for(w, w.detach().cpu()) for w in self.weights]
        return self._host_weights


def _standing_for(weight: Tensor, tensor: Tensor) -> Tensor:
    return nn.Parameter(tensor, requires_grad=False) if isinstance(weight, nn.Parameter) else tensor

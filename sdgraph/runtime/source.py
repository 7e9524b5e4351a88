"""A wrapped module or function, with the state that all of its input shapes share."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from .derived import Budget, DerivedWeights
from .devices.base import Device
from .watch import Watch

_serials = itertools.count()


class Source:
    def __init__(
        self, target: Callable[..., Any], name: str, device: Device, budget: Budget, held: int, pack: bool
    ) -> None:
        self.target, self.name, self.device = target, name, device
        self.serial = next(_serials)
        self.held = held  # leading arguments that stay the same over many calls
        self.pack = pack  # False where a second copy of the weights would buy too little
        self.watch = Watch(target)
        self.derived = DerivedWeights(budget)
        self._host_weights: list[Tensor] | None = None

    @property
    def weights(self) -> list[Tensor]:
        return self.watch.reach.tensors

    def forget_values(self) -> None:
        self._host_weights = None
        self.derived.mark_stale()

    def traced_weights(self) -> list[Tensor]:
        """The tensors that a trace's weight inputs refer to."""
        return self._weights_on_host() if self.device.traces_on_host else self.weights

    def _weights_on_host(self) -> list[Tensor]:
        if self._host_weights is None:
            self._host_weights = [weight if weight.is_cpu else _host_copy(weight) for weight in self.weights]
        return self._host_weights

    def on_host(self) -> AbstractContextManager[None]:
        """For the duration, the target computes with CPU copies of its weights."""
        pairs = zip(self.weights, self._weights_on_host(), strict=True)
        stand_ins = {id(weight): copy for weight, copy in pairs if copy is not weight}
        return self.watch.replaced(stand_ins) if stand_ins else nullcontext()


def _host_copy(weight: Tensor) -> Tensor:
    copy = weight.detach().cpu()
    return nn.Parameter(copy, requires_grad=False) if isinstance(weight, nn.Parameter) else copy

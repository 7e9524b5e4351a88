"""A wrapped module or function, with the state that all of its input shapes share."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from sdgraph.reporting.phases import Phases
from sdgraph.runtime.weights.store import WeightStore
from sdgraph.runtime.weights.watch import Watch

from .device import Device

# From a call's arguments to host arguments of the same form: those to check on, then variants of them.
Probes = Callable[..., list[tuple[Any, ...]]]


class Source:
    def __init__(
        self,
        target: Callable[..., Any],
        name: str,
        device: Device,
        store: WeightStore,
        phases: Phases,
        held: int,
        held_names: Collection[str],
        pack: bool,
        probes: Probes | None,
        is_private: bool,
    ) -> None:
        self.target, self.name, self.device = target, name, device
        self.phases = phases
        self.held = held  # leading arguments that stay the same over many calls
        self.held_names = held_names  # or keyword arguments that are likely to
        self.pack = pack  # False where a second copy of the weights would buy too little
        self.probes = probes  # only sdgraph's own stages have them
        self.store, self.watch = store, Watch(target, store, is_private)
        self._host_weights: tuple[object, list[Tensor]] | None = None  # with the keys and versions that were copied

    @property
    def weights(self) -> list[Tensor]:
        return self.watch.scan.tensors

    def forget(self) -> None:
        """Drop every reference to the module's tensors. The caller must have closed the module's programs."""
        self._host_weights = None
        self.watch.forget()

    def traced_weights(self) -> list[Tensor]:
        """The tensors that a trace's weight inputs refer to."""
        return self._weights_on_host() if self.device.weights_on_host else self.weights

    def on_host(self) -> AbstractContextManager[None]:
        """For the duration, the target computes with CPU copies of its weights."""
        pairs = zip(self.weights, self._weights_on_host(), strict=True)
        stand_ins = {id(weight): other for weight, other in pairs if other is not weight}
        return self.watch.replaced(stand_ins) if stand_ins else nullcontext()

    def _weights_on_host(self) -> list[Tensor]:
        versions = [(weight.key, weight.version) for weight in self.watch.state.weights]
        if self._host_weights is None or self._host_weights[0] != versions:
            self._host_weights = None  # so that the old copies are freed first
            self._host_weights = versions, [w if w.is_cpu else standing_for(w, w.detach().cpu()) for w in self.weights]
        return self._host_weights[1]


def standing_for(weight: Tensor, tensor: Tensor) -> Tensor:
    stand_in = nn.Parameter(tensor, requires_grad=False) if isinstance(weight, nn.Parameter) else tensor
    vars(stand_in).update(vars(weight))
    return stand_in

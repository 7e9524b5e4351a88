"""A wrapped module or function, with the state that all of its input shapes share."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from sdgraph.reporting.phases import Phases
from sdgraph.runtime.weights.ledger import Ledger
from sdgraph.runtime.weights.packed import PackedWeights
from sdgraph.runtime.weights.watch import Change, Watch

from .device import Device

# From a call's arguments to host arguments of the same form: those to check on, then variants of them.
Probes = Callable[..., list[tuple[Any, ...]]]


class Source:
    def __init__(
        self,
        target: Callable[..., Any],
        name: str,
        device: Device,
        ledger: Ledger,
        phases: Phases,
        held: int,
        held_names: Collection[str],
        pack: bool,
        probes: Probes | None,
    ) -> None:
        self.target, self.name, self.device = target, name, device
        self.phases = phases
        self.held = held  # leading arguments that stay the same over many calls
        self.held_names = held_names  # or keyword arguments that are likely to
        self.pack = pack  # False where a second copy of the weights would buy too little
        self.probes = probes  # only sdgraph's own stages have them
        self.watch = Watch(target, None if device.has_addresses else device.torch_device.type)
        self.packed = PackedWeights(ledger, device.refreshed)
        self.on_new_structure: Callable[[str], None] = lambda name: None
        self._host_weights: list[Tensor] | None = None

    @property
    def weights(self) -> list[Tensor]:
        return self.watch.scan.tensors

    def follow_changes(self, thorough: bool = False) -> Change:
        change = self.watch.poll(thorough)
        if change.structure:
            self.forget_packed()
            self.on_new_structure(change.structure.name)
        elif change.written:
            self.forget_values()
        return change

    def forget_values(self) -> None:
        self._host_weights = None
        self.packed.edition += 1

    def forget_packed(self) -> None:
        """Programs that are left keep theirs up to date."""
        self._host_weights = None
        self.packed = self.packed.emptied()

    def traced_weights(self) -> list[Tensor]:
        """The tensors that a trace's weight inputs refer to."""
        return self._weights_on_host() if self.device.weights_on_host else self.weights

    def on_host(self) -> AbstractContextManager[None]:
        """For the duration, the target computes with CPU copies of its weights."""
        pairs = zip(self.weights, self._weights_on_host(), strict=True)
        stand_ins = {id(weight): other for weight, other in pairs if other is not weight}
        return self.watch.replaced(stand_ins) if stand_ins else nullcontext()

    def _weights_on_host(self) -> list[Tensor]:
        if self._host_weights is None:
            self._host_weights = [w if w.is_cpu else standing_for(w, w.detach().cpu()) for w in self.weights]
        return self._host_weights


def standing_for(weight: Tensor, tensor: Tensor) -> Tensor:
    return nn.Parameter(tensor, requires_grad=False) if isinstance(weight, nn.Parameter) else tensor

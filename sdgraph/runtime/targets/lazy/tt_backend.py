"""Tenstorrent's own compiler, on top of XLA."""

from __future__ import annotations

from sdgraph.runtime.backends.folding import FoldingBackend
from sdgraph.runtime.core.device import Device


class TtBackend(FoldingBackend):
    warm_up_runs = 3  # with tracing on, the card compiles, records its trace, and only then replays

    def __init__(self, device: Device) -> None:
        super().__init__(device, "tt")
        self.name = "tt"

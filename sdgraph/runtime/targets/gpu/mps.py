"""Apple's GPUs. They have no graph API, so their fastest backend is `fx`."""

from typing import Any

import torch
from torch import Tensor

from sdgraph._errors import InputError
from sdgraph.runtime.device import Device, GraphUse
from sdgraph.runtime.passes.fuse_projections import fuse_projections
from sdgraph.runtime.passes.plan import Pass


class MpsDevice(Device):
    kind = "mps"
    api: Any = torch.mps
    float32_tolerance = 2e-3

    def __init__(self, index: int | None = None) -> None:
        super().__init__(index)
        if (index or 0) >= self.api.device_count():
            raise InputError(f"torch finds no device {self.name}; it needs a Mac with Metal. Choose --device cpu.")
        self._peak = 0

    @classmethod
    def is_present(cls) -> bool:
        return cls.api.device_count() > 0

    def passes(self, use: GraphUse) -> list[Pass]:
        return [fuse_projections]

    def synchronize(self) -> None:
        self.api.synchronize()
        self.peak_memory()

    def random_state(self) -> Tensor:
        return torch.cat([torch.get_rng_state(), self.api.get_rng_state()])

    def release_memory(self) -> None:
        self.peak_memory()
        self.api.empty_cache()

    def memory(self) -> tuple[int, int]:
        total = self.api.recommended_max_memory()
        return max(0, total - self.api.current_allocated_memory()), total

    def peak_memory(self) -> int:
        """Metal keeps no peak, so this is the most that was seen."""
        self._peak = max(self._peak, self.api.driver_allocated_memory())
        return self._peak

"""The settings that trade speed for memory, in the order in which they are tried after running out of memory."""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace

DENOISERS = ("unet_step", "refiner_step", "transformer")  # the stages that run at every step


@dataclass(frozen=True)
class MemoryPlan:
    packs_weights: bool = True
    batch_limit: int = sys.maxsize
    slices_attention: bool = False
    offloads: bool = False
    tiles_vae: bool = False
    packed_limit: int | None = None  # the most bytes of prepacked weights

    def next(self, stage: str, batch: int, on_host: bool) -> tuple[MemoryPlan, str] | None:
        """Return the next plan that can help this stage, and a description of the change.

        Return None if none is left.
        """
        batch, is_vae = min(batch, self.batch_limit), stage.startswith("vae")
        is_denoiser = stage in DENOISERS
        if stage == "loading":
            return None
        if self.packs_weights:
            return replace(self, packs_weights=False), "dropping cached graphs and packed weights"
        if is_denoiser and batch > 1:
            return replace(self, batch_limit=(batch + 1) // 2), f"splitting the batch to {(batch + 1) // 2} at a time"
        if (is_vae or is_denoiser) and not self.slices_attention:
            return replace(self, slices_attention=True), "slicing attention"
        if not on_host and not self.offloads:
            return replace(self, offloads=True), "moving idle stages off the device"
        if is_vae and not self.tiles_vae:
            return replace(self, tiles_vae=True), "tiling the VAE, which changes the picture slightly"
        return None

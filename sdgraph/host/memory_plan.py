"""The settings that trade speed for memory, in the order in which they are tried after running out of memory."""

from __future__ import annotations

import enum
import sys
from dataclasses import dataclass, replace

REMEDIES = frozenset({"drop prepacked weights", "split batch", "slice attention", "offload", "tile VAE"})
STREAM_BLOCKS = "stream blocks"  # a further remedy, which only diffusers' own pipelines have
_RESIDENT_SHARE_STEP = 0.25


class StageRole(enum.Enum):
    """What a stage does in its pipeline. This decides, among other things, which remedies can help it."""

    DENOISER = enum.auto()  # the UNet or transformer, which runs at every step
    TEXT_ENCODER = enum.auto()
    PICTURE_ENCODER = enum.auto()
    VAE = enum.auto()
    OTHER = enum.auto()


@dataclass(frozen=True)
class MemoryPlan:
    packs_weights: bool = True
    batch_limit: int = sys.maxsize
    slices_attention: bool = False
    offloads: bool = False
    resident_share: float = (
        1.0  # of the denoiser's weights that are estimated to fit on the device; the rest is streamed
    )
    tiles_vae: bool = False
    packed_limit: int | None = None  # the most bytes of prepacked weights

    def next(
        self, role: StageRole, batch: int, on_host: bool, remedies: frozenset[str] = REMEDIES
    ) -> tuple[MemoryPlan, str] | None:
        """Apply the first of `remedies` that is unused and can help such a stage. Return the plan and a description.

        Return None if none is left.
        """
        batch, is_vae, is_denoiser = min(batch, self.batch_limit), role is StageRole.VAE, role is StageRole.DENOISER
        if "drop prepacked weights" in remedies and self.packs_weights:
            return replace(self, packs_weights=False), "dropping cached graphs and packed weights"
        if "split batch" in remedies and is_denoiser and batch > 1:
            return replace(self, batch_limit=(batch + 1) // 2), f"splitting the batch to {(batch + 1) // 2} at a time"
        if "slice attention" in remedies and (is_vae or is_denoiser) and not self.slices_attention:
            return replace(self, slices_attention=True), "slicing attention"
        if "offload" in remedies and not on_host and not self.offloads:
            return replace(self, offloads=True), "moving idle stages off the device"
        if STREAM_BLOCKS in remedies and not on_host and self.resident_share > 0:
            share = self.resident_share - _RESIDENT_SHARE_STEP
            return replace(self, resident_share=share), f"streaming more blocks, to keep {share:.0%} as many resident"
        if "tile VAE" in remedies and is_vae and not self.tiles_vae:
            return replace(self, tiles_vae=True), "tiling the VAE, which changes the picture slightly"
        return None

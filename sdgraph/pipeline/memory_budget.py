"""`--max_memory`: the plan under which a request should fit, from estimates of what each stage needs."""

from __future__ import annotations

import logging
import math
from dataclasses import replace

import psutil
from torch import nn

from sdgraph._errors import InputError
from sdgraph._float32 import is_only_stored
from sdgraph.host.memory_plan import MemoryPlan
from sdgraph.models.model import Model
from sdgraph.runtime.device import Device

from .stages import TILE_LATENTS

log = logging.getLogger("sdgraph")

# A network's peak working memory in eager mode is about this many of its largest feature map, plus this many copies
# of its largest weight.
_UNET_MAPS, _CONTROLNET_MAPS, VAE_MAPS, _WEIGHT_COPIES = 40, 10, 6, 4
_LIBRARIES, _GRAPHS_AND_SLACK = 950e6, 250e6  # bytes


class MemoryBudget:
    def __init__(self, gigabytes: float, model: Model, device: Device) -> None:
        self._gigabytes, self._model, self._is_host = gigabytes, model, device.is_host
        self._base = _GRAPHS_AND_SLACK
        if self._is_host:
            weights = [weight for network, _ in self._stages(0, 0) for weight in network.parameters()]
            self._base = host_base_bytes(sum(weight.nbytes for weight in weights if not is_only_stored(weight)))

    def fit(self, plan: MemoryPlan, width: int, height: int, batch: int) -> MemoryPlan:
        """Return a plan that fits. In this order, and only as needed: prepack less, split the batch, offload, tile."""
        limit, batch = self._gigabytes * 1e9, min(batch, plan.batch_limit)
        for tiles in (plan.tiles_vae, True):
            for offloads in (plan.offloads, not self._is_host):
                for size in range(batch, 0, -1):
                    candidate = replace(plan, batch_limit=size, offloads=offloads, tiles_vae=tiles)
                    if (need := self._need(candidate, width * height)) <= limit:
                        return replace(candidate, packed_limit=int(limit - need))
        raise too_little_memory(self._gigabytes, need, width, height)

    def _need(self, plan: MemoryPlan, pixels: int) -> float:
        vae = self._model.spec.vae
        latents = 2 * plan.batch_limit * pixels // vae.factor**2
        pixels = min(pixels, (TILE_LATENTS * vae.factor) ** 2) if plan.tiles_vae else pixels
        stages = self._stages(latents, pixels)
        working = [working_bytes(network, values) for network, values in stages]
        weights = [0 if self._is_host else sum(p.nbytes for p in network.parameters()) for network, _ in stages]
        if plan.offloads:
            return self._base + max(map(sum, zip(working, weights, strict=True)))
        return self._base + max(working) + sum(weights)

    def _stages(self, latents: int, pixels: int) -> list[tuple[nn.Module, int]]:
        """Return each stage's networks, and how many activation values the stage holds at its peak."""
        model = self._model
        stages = [(model.vae, pixels * max(model.spec.vae.widths[:2]) * VAE_MAPS)]
        stages += [(adapter.tokens, 0) for adapter in model.image_adapters]
        for one in filter(None, (model, model.refiner)):
            add_ons = [*(net.network for net in one.controlnets), *(adapter.layers for adapter in one.image_adapters)]
            maps = _UNET_MAPS + _CONTROLNET_MAPS * len(one.controlnets)
            stages.append((nn.ModuleList([one.unet, *add_ons]), latents * one.spec.unet.widths[0] * maps))
            stages.append((nn.ModuleList(one.text_encoders), 0))
        return stages


def host_base_bytes(weights: int) -> float:
    """What a process on a CPU needs besides working memory, if its weights take this many bytes."""
    # The estimate is usually the larger. Every run then makes the same plan, and so finds the results of its graphs'
    # checks in the disk cache.
    return _GRAPHS_AND_SLACK + max(_LIBRARIES + weights, psutil.Process().memory_info().rss)


def too_little_memory(gigabytes: float, need: float, width: int, height: int) -> InputError:
    least = math.ceil(need / 1e8 + 0.1) / 10
    return InputError(
        f"--max_memory {gigabytes:g} is too little for this model at {width}x{height}; "
        f"the smallest that would do is {least:g}"
    )


def warn_of_tiling(gigabytes: float | None) -> None:
    log.warning("to fit in %g GB the VAE works in tiles, which changes pictures slightly", gigabytes)


def working_bytes(network: nn.Module, values: int) -> int:
    largest = max(
        (layer.weight.numel() for layer in network.modules() if isinstance(layer, (nn.Linear, nn.Conv2d))), default=0
    )
    return (values + largest * _WEIGHT_COPIES) * next(network.parameters()).element_size()

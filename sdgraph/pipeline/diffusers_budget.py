"""Decides, from the weights' sizes and from estimates, how the networks of a diffusers pipeline share their devices.

If they don't all fit, the text encoders and the VAE are offloaded. A single denoiser never is, so it keeps its device
graphs: it holds as many blocks as there is room for, and streams the others.
"""

from __future__ import annotations

import statistics
from collections import defaultdict
from dataclasses import replace

from torch import nn

from sdgraph.host.memory_plan import MemoryPlan, StageRole
from sdgraph.runtime.device import Device
from sdgraph.runtime.guards.subclasses import is_wrapper
from sdgraph.runtime.streaming import BUFFER_COUNT, weight_bytes

from .memory_budget import VAE_MAPS, host_base_bytes, too_little_memory, working_bytes
from .placement import Layout, Network, Residency

_IDLE_ROLES = (StageRole.TEXT_ENCODER, StageRole.PICTURE_ENCODER, StageRole.VAE)
# A block's peak working memory is about this many copies of its hidden states. Guidance may double the batch.
_BLOCK_MAPS, _GUIDED_BATCH = 40, 2
_UNPACKING_BYTES = 12  # for each value of a quantised layer: three float32 intermediates
_USABLE_SHARE = 0.95  # of a card's memory; the rest is lost to the allocator's rounding and to libraries' workspaces


class _Sizes:
    """The bytes that one network needs on its device."""

    def __init__(self, network: Network, pixels_per_token: int, prompt_tokens: int) -> None:
        module = network.module
        self.network, self.weights = network, weight_bytes(module)
        self.blocks = list(map(weight_bytes, network.blocks())) if network.can_leave_device else []
        self._fixed = working_bytes(module, 0)
        layers, itemsize = list(module.modules()), next(module.parameters()).element_size()
        if network.can_leave_device:  # a card unpacks a quantised layer whole, where a CPU takes a part at a time
            quantized = [one.weight for one in layers if isinstance(one, nn.Linear) and is_wrapper(one.weight)]
            self._fixed += _UNPACKING_BYTES * max((weight.numel() for weight in quantized), default=0)
        if network.role is StageRole.VAE:
            # The largest feature map has the picture's size, and twice the channels that the last convolution takes.
            convolutions = [layer for layer in layers if isinstance(layer, (nn.Conv2d, nn.Conv3d))]
            last = next((one for one in reversed(convolutions) if one.out_channels == 3), None)
            self._per_pixel, self._per_prompt = 2.0 * (last.in_channels if last else 128) * VAE_MAPS * itemsize, 0
            return
        width = statistics.mode([layer.in_features for layer in layers if isinstance(layer, nn.Linear)] or [0])
        is_denoiser = network.role is StageRole.DENOISER
        per_token = width * _BLOCK_MAPS * itemsize * (_GUIDED_BATCH if is_denoiser else 1)
        self._per_pixel, self._per_prompt = is_denoiser * per_token / pixels_per_token, per_token * prompt_tokens

    def working(self, pixels: int, frames: int, batch: int, tiles: bool) -> float:
        if tiles and self.network.role is StageRole.VAE:
            module = self.network.module
            side = getattr(module, "tile_sample_min_size", None) or getattr(module, "tile_sample_min_height", None)
            pixels = min(pixels, side**2) if side else pixels
        return self._fixed + batch * (self._per_pixel * pixels * frames + self._per_prompt)

    def resident_bytes(self, streamed: tuple[int, ...]) -> int:
        """The bytes of its resident weights, and of the buffers for the streamed ones."""
        sizes = [self.blocks[index] for index in streamed]
        return self.weights - sum(sizes) + BUFFER_COUNT * max(sizes, default=0)

    def streamed_for(self, room: float) -> tuple[int, ...]:
        """The fewest blocks to stream so that the weights fit in `room`, or else those that save the most memory.

        They are spread evenly, so that each is copied while resident blocks run.
        """
        total = len(self.blocks)
        choices = [tuple((step + 1) * total // count - 1 for step in range(count)) for count in range(total + 1)]
        return min(choices, key=lambda streamed: max(self.resident_bytes(streamed), room))


Working = dict[str, float]  # each network's working memory, by its name


class DiffusersBudget:
    def __init__(
        self,
        networks: list[Network],
        device: Device,
        gigabytes: float | None,
        pixels_per_token: int,
        prompt_tokens: int,
        releases_networks: bool = False,
    ) -> None:
        """`gigabytes` is `--max_memory`, which applies to `device`. Every card is also limited by its free memory.

        With `releases_networks`, a network on the host takes memory only while it runs.
        """
        self._releases_networks = releases_networks
        self._networks, self._device, self._gigabytes = networks, device, gigabytes
        self.frames = 1, 1  # of a video: its latent frames, and the frames that the VAE decodes at once
        self._tokens = pixels_per_token, prompt_tokens
        self._sizes: dict[object, list[_Sizes]] = {}  # by the device of their weights
        self._free: dict[object, int] = {}  # what each card had before the first network was put on it
        self._reserved: Working = defaultdict(float)  # it only grows, so that alternating sizes keep one layout
        on_host = sum(weight_bytes(network.module) for network in networks if not network.can_leave_device)
        self._base = host_base_bytes(on_host) - on_host if device.is_host else 0.0

    def forget_sizes(self) -> None:
        """Call this when the networks gain or lose weights."""
        self._sizes = {}

    def fit(self, plan: MemoryPlan, width: int, height: int, batch: int) -> tuple[MemoryPlan, Layout]:
        """Lay the networks out for one picture of this size. Under `--max_memory`, also limit the batch, or tile."""
        self._sizes, pixels = self._sizes or self._measure(), width * height
        if self._gigabytes:
            plan = self._tiled_if_needed(plan, self._gigabytes, width, height)
        for name, nbytes in self._working(pixels, 1, plan.tiles_vae).items():
            self._reserved[name] = max(self._reserved[name], nbytes)
        layout: dict[str, Residency] = {}
        for device_key, group in self._sizes.items():
            layout |= _lay_out(group, self._reserved, self._room(device_key, group[0].network), plan)
        if any(residency != Residency() for residency in layout.values()):
            plan = replace(plan, offloads=True, packed_limit=0)
        if not self._gigabytes:
            return plan, layout
        for size in range(min(batch, plan.batch_limit), 0, -1):
            if (spare := self._gigabytes * 1e9 - self._need(layout, self._working(pixels, size, plan.tiles_vae))) >= 0:
                break
        return replace(plan, batch_limit=size, packed_limit=0 if plan.offloads else max(0, int(spare))), layout

    def _measure(self) -> dict[object, list[_Sizes]]:
        groups = defaultdict[object, list[_Sizes]](list)
        for network in self._networks:
            groups[network.device.weight_device].append(_Sizes(network, *self._tokens))
        return dict(groups)

    def _tiled_if_needed(self, plan: MemoryPlan, gigabytes: float, width: int, height: int) -> MemoryPlan:
        for tiles in (plan.tiles_vae, True):
            working = self._working(width * height, 1, tiles)
            group = self._sizes[self._device.weight_device]
            need = min(self._need(_lay_out(group, working, room, MemoryPlan()), working) for room in (0, float("inf")))
            if need <= gigabytes * 1e9:
                return replace(plan, tiles_vae=tiles)
        raise too_little_memory(gigabytes, need, width, height)

    def _working(self, pixels: int, batch: int, tiles: bool) -> Working:
        frames = dict(zip((StageRole.DENOISER, StageRole.VAE), self.frames, strict=True))
        sizes = [one for group in self._sizes.values() for one in group]
        return {one.network.name: one.working(pixels, frames.get(one.network.role, 1), batch, tiles) for one in sizes}

    def _room(self, device_key: object, network: Network) -> float:
        if not network.can_leave_device:
            return float("inf")
        if device_key not in self._free:
            self._free[device_key] = network.device.memory()[0]
        limit = self._gigabytes * 1e9 if self._gigabytes and device_key == self._device.weight_device else float("inf")
        return min(self._free[device_key], limit) * _USABLE_SHARE

    def _need(self, layout: Layout, working: Working) -> float:
        """The peak on the main device, as `--max_memory` counts it."""
        if self._releases_networks and self._device.is_host:
            layout = dict.fromkeys(layout, Residency(is_offloaded=True))
        peak = _peak(self._sizes[self._device.weight_device], layout, working)
        return self._base + peak if self._device.is_host else peak / _USABLE_SHARE


def _lay_out(group: list[_Sizes], working: Working, room: float, plan: MemoryPlan) -> dict[str, Residency]:
    """`group` has the networks of one device. If nothing fits in `room`, return the layout that needs least."""
    layout = {one.network.name: Residency() for one in group}
    is_forced = plan.offloads or plan.resident_share < 1
    if not group[0].network.can_leave_device or (_peak(group, layout, working) <= room and not is_forced):
        return layout
    takes_turns = sum(one.network.role is StageRole.DENOISER for one in group) > 1  # as Wan 2.2's two experts do
    idle = [one for one in group if one.network.role in _IDLE_ROLES or takes_turns]
    staying = [one for one in group if one not in idle]
    # The idle networks get only the least that they need, since streaming costs a network that runs once very little.
    layout |= {one.network.name: Residency(True, one.streamed_for(0)) for one in idle}
    total = sum(one.weights for one in staying)
    left = min(total, room - (_peak(group, layout, working) - total)) * plan.resident_share
    least = [one.resident_bytes(one.streamed_for(0)) for one in staying]
    for one, floor in zip(staying, least, strict=True):  # each gets the same share of what it could stream
        share = (left - sum(least)) / max(total - sum(least), 1)
        layout[one.network.name] = Residency(False, one.streamed_for(floor + share * (one.weights - floor)))
    for one in idle if plan.resident_share == 1 else ():
        if _peak(group, unstreamed := layout | {one.network.name: Residency(True)}, working) <= room:
            layout = unstreamed
    return layout


def _peak(group: list[_Sizes], layout: Layout, working: Working) -> float:
    """The graphs of the networks that stay share one pool of working memory, which an offloaded network can't use."""
    resident, pool, offloaded = 0, 0.0, 0.0
    for one in group:
        residency, own = layout[one.network.name], working[one.network.name]
        if residency.is_offloaded:
            offloaded = max(offloaded, one.resident_bytes(residency.streamed) + own)
        else:
            resident, pool = resident + one.resident_bytes(residency.streamed), max(pool, own)
    return resident + pool + offloaded

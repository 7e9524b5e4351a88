"""Noise is drawn on the CPU in float32, so a picture doesn't depend on the device or its precision."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sdgraph.api.extras import import_extra
from sdgraph.api.request import Item, Request
from sdgraph.sampling.solvers import SolverStep

Draw = Callable[[], Tensor]
StepNoise = Callable[[SolverStep], Tensor]  # returns the noise that a step adds

_TREE_DIGITS = 6  # torchsde rounds a tree's ends to this many decimals, and warns of a query beyond them
_PARALLEL = 0.9995  # above this cosine, two noises count as the same


class NoiseSource:
    def __init__(self) -> None:
        # The seed stream last used, the index of a batch in it, and the generator's state at that batch's start.
        self._position: tuple[Any, int, Tensor] | None = None

    def start(self, request: Request, indices: Sequence[int], shape: tuple[int, ...], draws_per_batch: int) -> Draw:
        """Return a function that draws the next noise for the pictures at these indices."""
        if request.stream is None:
            generators = [torch.Generator().manual_seed(int(request.items[index].seed)) for index in indices]
            return lambda: torch.cat([torch.randn((1, *shape), generator=generator) for generator in generators])
        batch_shape = (request.batch_size, *shape)
        stream = self._seek(*request.stream, batch_shape, draws_per_batch)
        return lambda: torch.randn(batch_shape, generator=stream)[list(indices)]

    def _seek(self, seed: int, batch: int, shape: tuple[int, ...], draws_per_batch: int) -> torch.Generator:
        """Return a generator that has skipped the earlier batches' noise, so that any worker can make any batch."""
        generator, key, reached = torch.Generator().manual_seed(int(seed)), (seed, shape, draws_per_batch), 0
        if self._position and self._position[0] == key and self._position[1] <= batch:
            reached = self._position[1]
            generator.set_state(self._position[2])
        for _ in range((batch - reached) * draws_per_batch):
            torch.randn(shape, generator=generator)
        self._position = (key, batch, generator.get_state())
        return generator


def brownian_noise(
    request: Request, indices: Sequence[int], shape: tuple[int, ...], sigma_range: tuple[float, float]
) -> StepNoise:
    """Return the steps' noise as increments of one Brownian path for each picture, as in k-diffusion and A1111.

    A path depends only on the picture's seed and the range of sigma, so other step counts give a similar picture.
    """
    torchsde = import_extra("torchsde", "an SDE sampler")
    seeds = [request.items[index].seed for index in indices]
    if request.stream:
        first, batch = request.stream
        seeds = [first + batch * request.batch_size + index for index in indices]
    lowest, highest = (round(sigma, _TREE_DIGITS) for sigma in sigma_range)
    trees = [torchsde.BrownianTree(lowest, torch.zeros(shape), highest, entropy=int(seed)) for seed in seeds]

    def noise(step: SolverStep) -> Tensor:
        start, end = step.noise_span or (step.sigma, step.sigma_next)
        # Sampling runs from high sigma to low, which is backwards along the path.
        interval = round(end, _TREE_DIGITS), round(start, _TREE_DIGITS)
        return torch.stack([tree(*interval) for tree in trees]) / -math.sqrt(start - end)

    return noise


def with_variations(noise: Tensor, items: Sequence[Item]) -> Tensor:
    """Turn each picture's noise towards the noise of its variation seed."""
    varied = noise.clone()
    for index, item in enumerate(items):
        if item.variation_strength:
            other = torch.randn(noise.shape[1:], generator=torch.Generator().manual_seed(int(item.second_seed)))
            varied[index] = _slerp(noise[index], other, item.variation_strength)
    return varied


def _slerp(start: Tensor, end: Tensor, fraction: float) -> Tensor:
    """Interpolate on a sphere. As in A1111, each column of each channel is a vector of its own."""
    cosine = torch.cosine_similarity(start, end, dim=1).unsqueeze(1)
    angle = cosine.clamp(-1, 1).acos()
    turned = (((1 - fraction) * angle).sin() * start + (fraction * angle).sin() * end) / angle.sin()
    # Parallel columns span no plane. Those of equal seeds are parallel, and so are those of a latent of height 1.
    return torch.where(cosine.abs() > _PARALLEL, start.lerp(end, fraction), turned)

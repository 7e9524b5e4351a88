"""Noise is drawn on the CPU in float32, so a picture doesn't depend on the device or its precision."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sdgraph.api.request import Request

Draw = Callable[[], Tensor]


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

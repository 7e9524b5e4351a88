"""Rough pictures of latents, by a linear map that is fitted to what this model's own VAE has decoded."""

from __future__ import annotations

import time

import torch
from PIL import Image
from torch import Tensor, nn

from .pixels import to_picture

_SECONDS_APART = 0.5
_DECAY = 0.9  # earlier pictures count less and less in the fit, so that the map adapts to a swapped VAE


class Previewer:
    """Fits RGB to a latent's channels by least squares. `_moments` and `_products` are the normal equations."""

    def __init__(self, channels: int) -> None:
        self._moments, self._products = torch.zeros(channels + 1, channels + 1), torch.zeros(channels + 1, 3)
        self._shown = 0.0

    def learn(self, latent: Tensor, decoded: Tensor) -> None:
        inputs = _with_ones(latent)
        colours = (
            nn.functional.adaptive_avg_pool2d(decoded.clamp(-1, 1), (latent.shape[1], latent.shape[2])).flatten(1).T
        )
        inputs = inputs.flatten(0, 1) / latent[0].numel() ** 0.5
        self._moments = _DECAY * self._moments + inputs.T @ inputs
        self._products = _DECAY * self._products + inputs.T @ colours / latent[0].numel() ** 0.5

    def is_due(self) -> bool:
        return time.monotonic() > self._shown + _SECONDS_APART

    def pictures(self, latents: Tensor) -> list[Image.Image]:
        self._shown = time.monotonic()
        regularised = self._moments + 1e-3 * (1 + self._moments.trace()) * torch.eye(len(self._moments))
        weights = torch.linalg.solve(regularised, self._products)
        return [to_picture((_with_ones(latent) @ weights).nan_to_num().permute(2, 0, 1)) for latent in latents]


def _with_ones(latent: Tensor) -> Tensor:
    return torch.cat([latent, torch.ones_like(latent[:1])]).permute(1, 2, 0)

"""Rough pictures of latents, with one pixel for each latent.

Stable Diffusion's VAE is too slow for previews, so a linear map from a latent's channels to RGB stands in for it. A
tiny VAE, such as the demo model's, is far from linear, and is cheap enough to decode the previews itself.
"""

from __future__ import annotations

import copy
import time
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from sdgraph.models.model import Model

from .pixels import to_picture

_SECONDS_APART = 0.5
_LARGEST_TIME_SHARE = 0.1  # of a render, for making previews
_SLOW_STEP_SECONDS = 0.1
_DECAY = 0.9  # earlier pictures count less and less in the fit, so that the map adapts to a swapped VAE
_TINY_DECODER_PARAMETERS = 5_000_000  # Stable Diffusion's has 49 million
_LONGEST_DECODED_SIDE = 32  # in latents; a larger latent is shrunk before a tiny VAE decodes it


class Previewer:
    """`_moments` and `_products` are the normal equations of a least-squares fit to what the VAE has decoded."""

    def __init__(self, model: Model) -> None:
        self._model, channels = model, model.spec.vae.latent_channels
        self._moments, self._products = torch.zeros(channels + 1, channels + 1), torch.zeros(channels + 1, 3)
        self._has_tiny_vae = sum(map(torch.numel, model.vae.decoder.parameters())) < _TINY_DECODER_PARAMETERS
        self._vae_on_cpu: Any = None  # a copy, since the model's own may be on a device, or offloaded
        self._due = self._asked = 0.0

    def learn(self, latent: Tensor, decoded: Tensor) -> None:
        inputs = _with_ones(latent)
        colours = _at_size_of(latent, decoded).flatten(1).T
        inputs = inputs.flatten(0, 1) / latent[0].numel() ** 0.5
        self._moments = _DECAY * self._moments + inputs.T @ inputs
        self._products = _DECAY * self._products + inputs.T @ colours / latent[0].numel() ** 0.5

    def is_due(self) -> bool:
        """After True, the caller waits for the device's latents and passes them to `pictures`."""
        self._asked = time.monotonic()
        return self._asked >= self._due

    def pictures(self, latents: Tensor) -> list[Image.Image]:
        started = time.monotonic()
        colours = self._decoded(latents) if self._has_tiny_vae else self._mapped(latents)
        self._due = started + max(_SECONDS_APART, (time.monotonic() - started) / _LARGEST_TIME_SHARE)
        # A GPU runs behind the host, and steps that are queued on it can't be cancelled. Previewing every slow step
        # keeps the host from queueing more than one.
        if started - self._asked > _SLOW_STEP_SECONDS:
            self._due = started
        return [to_picture(one.nan_to_num()) for one in colours]

    def _mapped(self, latents: Tensor) -> list[Tensor]:
        regularised = self._moments + 1e-3 * (1 + self._moments.trace()) * torch.eye(len(self._moments))
        weights = torch.linalg.solve(regularised, self._products)
        return [(_with_ones(latent) @ weights).permute(2, 0, 1) for latent in latents]

    def _decoded(self, latents: Tensor) -> list[Tensor]:
        if self._vae_on_cpu is None:
            self._vae_on_cpu = copy.deepcopy(self._model.vae).cpu().float()
        self._vae_on_cpu.load_state_dict(self._model.vae.state_dict())  # the model's weights may have been swapped
        size = [min(side, _LONGEST_DECODED_SIDE) for side in latents.shape[2:]]
        small = nn.functional.interpolate(latents.float(), size, mode="nearest-exact") / self._model.spec.scale_factor
        return [_at_size_of(latents[0], one) for one in self._vae_on_cpu.decode(small).sample]


def _at_size_of(latent: Tensor, decoded: Tensor) -> Tensor:
    return nn.functional.adaptive_avg_pool2d(decoded.clamp(-1, 1), (latent.shape[1], latent.shape[2]))


def _with_ones(latent: Tensor) -> Tensor:
    return torch.cat([latent, torch.ones_like(latent[:1])]).permute(1, 2, 0)

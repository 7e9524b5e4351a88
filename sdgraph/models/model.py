"""A loaded model: the networks, on the CPU, and the noise schedule."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from sdgraph.formats.spec import ModelSpec

from .controlnet import ControlNet
from .image_adapter import ImageAdapter
from .text_encoder import TextEncoder

_MIN_ALPHA = 2.0**-24  # as in diffusers, this replaces an alphas_cumprod of 0, so that sigma stays finite


@dataclass
class Model:
    spec: ModelSpec
    path: Path
    unet: Any
    vae: Any
    text_encoders: list[TextEncoder]
    alphas_cumprod: np.ndarray
    has_v_pred_key: bool = False
    controlnets: list[ControlNet] = field(default_factory=list)
    image_adapters: list[ImageAdapter] = field(default_factory=list)
    refiner: Model | None = None

    def networks(self) -> list[Any]:
        return [self.unet, self.vae, *self.text_encoders]

    @property
    def schedule(self) -> np.ndarray:
        """`alphas_cumprod`, rescaled to zero terminal SNR if the model was trained that way."""
        if not self.spec.zero_snr:
            return self.alphas_cumprod
        # Lin et al., "Common Diffusion Noise Schedules and Sample Steps are Flawed" (2023), algorithm 1.
        root = np.sqrt(self.alphas_cumprod)
        return np.maximum(((root - root[-1]) * root[0] / (root[0] - root[-1])) ** 2, _MIN_ALPHA)


def alphas_cumprod(spec: ModelSpec) -> np.ndarray:
    first, last = spec.beta_range
    return np.cumprod(1 - np.linspace(first**0.5, last**0.5, spec.timesteps) ** 2)

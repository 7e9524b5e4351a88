"""A loaded model: the networks, on the CPU, and the noise schedule."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sdgraph.formats.spec import ModelSpec

from .text_encoder import TextEncoder


@dataclass
class Model:
    spec: ModelSpec
    path: Path
    unet: Any
    vae: Any
    text_encoders: list[TextEncoder]
    alphas_cumprod: np.ndarray
    prediction_is_assumed: bool = False


def alphas_cumprod(spec: ModelSpec) -> np.ndarray:
    first, last = spec.beta_range
    return np.cumprod(1 - np.linspace(first**0.5, last**0.5, spec.timesteps) ** 2)

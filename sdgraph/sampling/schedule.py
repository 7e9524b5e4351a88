"""Where a sampler stops on the way from noise to picture, as sigmas and timesteps."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

_KARRAS_RHO = 7


@dataclass(frozen=True)
class Grid:
    timesteps: np.ndarray  # one per step
    sigmas: np.ndarray  # one more: where the last step lands
    noise_scale: float  # the first latent is unit noise times this

    def last(self, steps: int) -> Grid:
        skipped = max(len(self.timesteps) - steps, 0)
        return Grid(self.timesteps[skipped:], self.sigmas[skipped:], self.noise_scale)


class Schedule:
    def __init__(self, alphas_cumprod: np.ndarray, whole_timesteps: bool = False) -> None:
        self._kept, self._whole_timesteps = alphas_cumprod, whole_timesteps  # SDXL's samplers use whole ones
        self._log_sigmas = np.log(_sigma(alphas_cumprod))
        self._indices = np.arange(len(alphas_cumprod))

    def grid(self, sampler: str, steps: int, karras: bool) -> Grid:
        last = len(self._kept) - 1
        if sampler in ("ddim", "plms"):
            # The original indexes past the end for some step counts; those stop at the last timestep.
            timesteps = np.unique(np.minimum(self._indices[:: max((last + 1) // steps, 1)] + 1, last))[::-1]
            return _unit_variance(timesteps, _sigma(self._kept[[*timesteps, 0]]))
        if sampler == "dpm":
            points = np.linspace(last, 0, steps + 1)
            return _unit_variance(points[:-1], _sigma(np.exp(np.interp(points, self._indices, np.log(self._kept)))))
        if karras:
            high, low = np.exp(self._log_sigmas[[-1, 0]] / _KARRAS_RHO)
            timesteps = np.interp(_KARRAS_RHO * np.log(np.linspace(high, low, steps)), self._log_sigmas, self._indices)
        elif self._whole_timesteps:
            timesteps = np.unique(np.linspace(last, 0, steps, endpoint=False).astype(int))[::-1]
        else:
            timesteps = np.linspace(last, 0, steps)
        sigmas = np.append(np.exp(np.interp(timesteps, self._indices, self._log_sigmas)), 0.0)
        return _unit_variance(timesteps, sigmas) if self._whole_timesteps else Grid(timesteps, sigmas, sigmas[0])


def _sigma(kept: np.ndarray) -> np.ndarray:
    return np.sqrt((1 - kept) / kept)


def _unit_variance(timesteps: np.ndarray, sigmas: np.ndarray) -> Grid:
    return Grid(timesteps, sigmas, math.hypot(1, sigmas[0]))

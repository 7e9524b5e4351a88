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
        self._last = len(alphas_cumprod) - 1

    def strided(self, steps: int) -> Grid:
        """DDIM's. The original indexes past the end for some step counts; those stop at the last timestep."""
        timesteps = np.unique(np.minimum(self._indices[:: max((self._last + 1) // steps, 1)] + 1, self._last))[::-1]
        return _unit_variance(timesteps, _sigma(self._kept[[*timesteps, 0]]))

    def continuous(self, steps: int) -> Grid:
        points = np.linspace(self._last, 0, steps + 1)
        return _unit_variance(points[:-1], _sigma(np.exp(np.interp(points, self._indices, np.log(self._kept)))))

    def karras(self, steps: int) -> Grid:
        high, low = np.exp(self._log_sigmas[[-1, 0]] / _KARRAS_RHO)
        log_sigmas = _KARRAS_RHO * np.log(np.linspace(high, low, steps))
        return self._down_to_zero(np.interp(log_sigmas, self._log_sigmas, self._indices))

    def uniform(self, steps: int) -> Grid:
        if self._whole_timesteps:
            return self._down_to_zero(np.unique(np.linspace(self._last, 0, steps, endpoint=False).astype(int))[::-1])
        return self._down_to_zero(np.linspace(self._last, 0, steps))

    def _down_to_zero(self, timesteps: np.ndarray) -> Grid:
        sigmas = np.append(np.exp(np.interp(timesteps, self._indices, self._log_sigmas)), 0.0)
        return _unit_variance(timesteps, sigmas) if self._whole_timesteps else Grid(timesteps, sigmas, sigmas[0])


def _sigma(kept: np.ndarray) -> np.ndarray:
    return np.sqrt((1 - kept) / kept)


def _unit_variance(timesteps: np.ndarray, sigmas: np.ndarray) -> Grid:
    return Grid(timesteps, sigmas, math.hypot(1, sigmas[0]))

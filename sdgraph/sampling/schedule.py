"""Noise schedules: the sigmas and timesteps that a sampler visits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

# Each schedule's name in `--schedule`, and A1111's label for it.
SCHEDULES = {
    "uniform": "Uniform",
    "karras": "Karras",
    "exponential": "Exponential",
    "trailing": "SGM Uniform",
    "simple": "Simple",
    "normal": "Normal",
    "beta": "Beta",
    "beta_linear": "Beta Linear",  # A1111 1.10 calls it Beta
    "ays": "Align Your Steps",
}
_KARRAS_RHO = 7
_DISTILLED_STEPS = 50  # an LCM was trained on this many timesteps
# Sabour et al., "Align Your Steps" (2024), table 3.
_ALIGNED = (14.615, 6.475, 3.861, 2.697, 1.886, 1.396, 0.963, 0.652, 0.399, 0.152, 0.029)
_ALIGNED_XL = (14.615, 6.315, 3.771, 2.181, 1.342, 0.862, 0.555, 0.380, 0.234, 0.113, 0.029)


@dataclass(frozen=True)
class Grid:
    """The noise levels of one denoising pass, from the noisiest down."""

    timesteps: np.ndarray  # one per step
    sigmas: np.ndarray  # one per step, and then the level at which the last step ends
    noise_scale: float  # the first latent is unit noise times this
    schedule: Schedule | None = None  # the model's training levels, for a solver that goes between the grid's own

    def last(self, steps: int) -> Grid:
        skipped = max(len(self.timesteps) - steps, 0)
        return replace(self, timesteps=self.timesteps[skipped:], sigmas=self.sigmas[skipped:])

    def timestep_at(self, sigma: float) -> float:
        assert self.schedule
        return float(self.schedule.listed([sigma]).timesteps[0])

    def without_penultimate_sigma(self) -> Grid:
        """Leave out the last level above zero, so that the last step starts from the level before it."""
        return replace(self, timesteps=self.timesteps[:-1], sigmas=np.delete(self.sigmas, -2))

    def with_unit_variance(self) -> Grid:
        return _unit_variance(self.timesteps, self.sigmas)


def karras_sigmas(high: float, low: float, count: int) -> np.ndarray:
    return np.linspace(high ** (1 / _KARRAS_RHO), low ** (1 / _KARRAS_RHO), count) ** _KARRAS_RHO


def beta_fractions(steps: int) -> np.ndarray:
    """Falling fractions of the timesteps, dense at both ends: quantiles of Beta(0.6, 0.6) (Lee et al., 2024)."""
    # With x = sin(angle)^2 the density is sin(2 * angle)^0.2, which is finite and so easy to integrate.
    angles = np.linspace(0, math.pi / 2, 1 << 16)
    cumulative = np.concatenate([[0], np.cumsum(np.sin(angles[1:] + angles[:-1]) ** 0.2)])
    return np.sin(np.interp(np.linspace(1, 0, steps, endpoint=False), cumulative / cumulative[-1], angles)) ** 2


class Schedule:
    """A model's training noise levels. Each public method picks a sampling grid from them."""

    def __init__(self, alphas_cumprod: np.ndarray, is_sdxl: bool = False) -> None:
        self._alphas_cumprod, self._is_sdxl = alphas_cumprod, is_sdxl
        self._log_sigmas = np.log(_sigma(alphas_cumprod))
        self._indices = np.arange(len(alphas_cumprod))
        self._last = len(alphas_cumprod) - 1

    def strided(self, steps: int) -> Grid:
        """DDIM's grid. For some step counts the original indexes past the end; here they stop at the last timestep."""
        timesteps = np.unique(np.minimum(self._indices[:: max((self._last + 1) // steps, 1)] + 1, self._last))[::-1]
        return _unit_variance(timesteps, _sigma(self._alphas_cumprod[[*timesteps, 0]]))

    def continuous(self, steps: int) -> Grid:
        """The original DPM-Solver's grid: evenly spaced fractional timesteps."""
        points = np.linspace(self._last, 0, steps + 1)
        return _unit_variance(
            points[:-1], _sigma(np.exp(np.interp(points, self._indices, np.log(self._alphas_cumprod))))
        )

    def distilled(self, steps: int) -> Grid:
        """LCM's grid: a subset of the timesteps that it was distilled on."""
        count = min(max(steps, _DISTILLED_STEPS), self._last + 1)
        trained = np.arange(count, 0, -1) * (self._last + 1) // count - 1
        return self._down_to_zero(trained[np.unique(np.arange(steps) * count // steps)])

    def rounded(self, steps: int) -> Grid:
        """The grid of diffusers' multistep solvers: evenly spaced, and rounded to integers."""
        return self._down_to_zero(np.unique(np.linspace(0, self._last, steps + 1)[1:].round())[::-1])

    def karras(self, steps: int) -> Grid:
        high, low = np.exp(self._log_sigmas[[-1, 0]])
        grid = self.listed(karras_sigmas(high, low, steps))
        return grid.with_unit_variance() if self._is_sdxl else grid

    def uniform(self, steps: int) -> Grid:
        if self._is_sdxl:  # SDXL's original samplers use integer timesteps
            timesteps = np.unique(np.linspace(self._last, 0, steps, endpoint=False).astype(int))[::-1]
            return self._down_to_zero(timesteps).with_unit_variance()
        return self.normal(steps)

    def normal(self, steps: int) -> Grid:
        """Evenly spaced fractional timesteps from the last to the first, for every model family."""
        return self._down_to_zero(np.linspace(self._last, 0, steps))

    def simple(self, steps: int) -> Grid:
        """Like `trailing`, but the distance from the last timestep is rounded down, as in ComfyUI and A1111."""
        distances = (np.arange(steps) * ((self._last + 1) / steps)).astype(int)
        return self._down_to_zero(self._last - np.unique(distances))

    def exponential(self, steps: int) -> Grid:
        return self.listed(np.exp(np.linspace(self._log_sigmas[-1], self._log_sigmas[0], steps)))

    def trailing(self, steps: int) -> Grid:
        """diffusers' "trailing" timesteps, on which Turbo, Lightning and Hyper models were trained."""
        ends = np.linspace(self._last + 1, 0, steps, endpoint=False).round()
        return self._down_to_zero(np.unique(np.maximum(ends - 1, 0))[::-1])

    def beta(self, steps: int) -> Grid:
        """ComfyUI's grid. It rounds to whole timesteps, which would drop some of several hundred steps."""
        exact = (beta_fractions(steps) * self._last).round(6)  # so that the median, a tie, rounds as the exact one does
        return self._down_to_zero(exact.round() if len(np.unique(exact.round())) == steps else exact)

    def beta_linear(self, steps: int) -> Grid:
        """A1111 1.10's Beta, which takes the quantiles as fractions of the range of sigma and not of the timesteps."""
        high, low = np.exp(self._log_sigmas[[-1, 0]])
        fractions = np.append(beta_fractions(steps - 1), 0) if steps > 1 else np.ones(1)
        return self.listed(low + fractions * (high - low))

    def ays(self, steps: int) -> Grid:
        table = np.log(_ALIGNED_XL if self._is_sdxl else _ALIGNED)
        positions = np.linspace(0, len(table) - 1, steps, endpoint=False)
        return self.listed(np.exp(np.interp(positions, np.arange(len(table)), table)))

    def listed(self, sigmas: Sequence[float] | np.ndarray) -> Grid:
        timesteps = np.interp(np.log(sigmas), self._log_sigmas, self._indices)
        return Grid(timesteps, np.append(sigmas, 0.0), float(sigmas[0]))

    def _down_to_zero(self, timesteps: np.ndarray) -> Grid:
        sigmas = np.exp(np.interp(timesteps, self._indices, self._log_sigmas))
        return Grid(timesteps, np.append(sigmas, 0.0), sigmas[0])


def _sigma(alphas_cumprod: np.ndarray) -> np.ndarray:
    return np.sqrt((1 - alphas_cumprod) / alphas_cumprod)


def _unit_variance(timesteps: np.ndarray, sigmas: np.ndarray) -> Grid:
    return Grid(timesteps, sigmas, math.hypot(1, sigmas[0]))

"""Every sampler as data: one set of coefficients per UNet call, built on the host in float64.

    out = guide(unet(x / sqrt(1 + sigma^2), t))
    d   = p * x + q * out                           # eps or x0, from an eps or a v model
    [x, h1, h2, h3] = W . [x, d, h1, h2, h3, noise]

h1 to h3 are the earlier values of d. The coefficients are inputs of the graph,
so one captured step serves every sampler, step count and schedule.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import Polynomial

from .schedule import Grid

_ADAMS_BASHFORTH = ([1], [3 / 2, -1 / 2], [23 / 12, -16 / 12, 5 / 12], [55 / 24, -59 / 24, 37 / 24, -9 / 24])
_CONSISTENCY_SCALE = 10 / 0.5  # LCM's timestep scaling, over its sigma_data


class Coefficients(NamedTuple):
    """The layout of the tensor that passes a SolverStep to the graph.

    The fields are floats when the tensor is built (`joined`), and tensors when the graph reads it (`split`).
    """

    input_scale: Any
    timestep: Any
    d_from_x: Any
    d_from_output: Any
    sigma_next: Any
    clean_from_x: Any
    clean_from_output: Any
    forecast: Any
    mixing: Any  # W, flattened

    def joined(self) -> list[float]:
        return [*self[:-1], *self.mixing]

    @classmethod
    def split(cls, values: Any) -> Coefficients:
        scalars = len(cls._fields) - 1
        return cls._make([*(values[index] for index in range(scalars)), values[scalars:]])


@dataclass(frozen=True)
class SolverStep:
    """One UNet call and the update after it. The new latent is a weighted sum, with the weights below."""

    timestep: float
    sigma: float
    sigma_next: float
    x: float = 1.0  # the weight of the old latent
    history: list[float] = field(default_factory=list)  # the weights of d, h1, h2 and h3
    noise: float = 0.0  # the weight of fresh noise
    d_is_x0: bool = False
    keeps_history: bool = False  # otherwise d moves into h1, h1 into h2, and so on
    forecast: float | None = None  # set where the UNet is skipped; see forecast.py

    def coefficients(self, prediction: str) -> list[float]:
        sigma, c_in = self.sigma, 1 / math.hypot(1, self.sigma)
        to_x0 = (1.0, -sigma) if prediction == "eps" else (c_in**2, -sigma * c_in)
        to_d = to_x0 if self.d_is_x0 else ((1 - to_x0[0]) / sigma, -to_x0[1] / sigma)
        forecast = self.forecast or 0.0
        mixing = np.eye(4, 6, 1 if self.keeps_history else 0)
        mixing[0] = [self.x, *self.history, *[0.0] * (4 - len(self.history)), self.noise]
        return Coefficients(c_in, self.timestep, *to_d, self.sigma_next, *to_x0, forecast, mixing.flat).joined()


def steps_of(grid: Grid) -> Iterator[tuple[int, float, float, float]]:
    for i, timestep in enumerate(grid.timesteps):
        yield i, float(timestep), float(grid.sigmas[i]), float(grid.sigmas[i + 1])


def euler(grid: Grid, eta: float) -> Iterator[SolverStep]:
    """Euler, or with eta ancestral Euler. DDIM is the same update on a different grid."""
    for _, timestep, sigma, target in steps_of(grid):
        up = min(eta * target * math.sqrt(1 - (target / sigma) ** 2), target)
        yield SolverStep(timestep, sigma, target, history=[math.sqrt(target**2 - up**2) - sigma], noise=up)


def plms(grid: Grid, eta: float) -> Iterator[SolverStep]:
    for i, timestep, sigma, target in steps_of(grid):
        step = target - sigma
        yield SolverStep(timestep, sigma, target, history=[step * weight for weight in _ADAMS_BASHFORTH[min(i, 3)]])
        if i == 0 and target:
            yield _corrector(float(grid.timesteps[min(1, len(grid.timesteps) - 1)]), sigma, target)


def lms(grid: Grid, eta: float) -> Iterator[SolverStep]:
    for i, timestep, sigma, target in steps_of(grid):
        offsets = [grid.sigmas[i - back] - sigma for back in range(min(i + 1, 4))]
        weights = []
        for offset in offsets:  # integrate each Lagrange basis polynomial over the step
            basis = Polynomial([1.0])
            for other in offsets:
                if other != offset:
                    basis *= Polynomial([-other, 1]) / (offset - other)
            weights.append(float(basis.integ()(target - sigma)))
        yield SolverStep(timestep, sigma, target, history=weights)


def heun(grid: Grid, eta: float) -> Iterator[SolverStep]:
    for i, timestep, sigma, target in steps_of(grid):
        yield SolverStep(timestep, sigma, target, history=[target - sigma])
        if target:
            yield _corrector(float(grid.timesteps[i + 1]), sigma, target)


def _corrector(timestep: float, sigma: float, target: float) -> SolverStep:
    """Call the UNet again where an Euler step ended, and redo the step with the mean of both slopes."""
    step = target - sigma
    return SolverStep(timestep, target, target, history=[step / 2, -step / 2], keeps_history=True)


def lcm(grid: Grid, eta: float) -> Iterator[SolverStep]:
    """Jump to the clean latent, and add fresh noise."""
    for _, timestep, sigma, target in steps_of(grid):
        skip = 1 / (1 + (timestep * _CONSISTENCY_SCALE) ** 2)
        yield SolverStep(
            timestep, sigma, target, skip / math.hypot(1, sigma), [math.sqrt(1 - skip)], target, d_is_x0=True
        )

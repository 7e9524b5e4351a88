"""Every sampler as data: one set of coefficients per UNet call, built on the host in float64.

    out = guide(unet(x / sqrt(1 + sigma^2), t))
    d   = p * x + q * out                           # eps or x0, from an eps or a v model
    [x, h1, h2, h3] = W . [x, d, h1, h2, h3, noise]

h1 to h3 are the earlier values of d, or a latent that was saved. The coefficients are inputs of the graph,
so one captured step serves every sampler, step count and schedule.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import Polynomial

from .schedule import Grid, karras_sigmas

_ADAMS_BASHFORTH = ([1], [3 / 2, -1 / 2], [23 / 12, -16 / 12, 5 / 12], [55 / 24, -59 / 24, 37 / 24, -9 / 24])
_CONSISTENCY_SCALE = 10 / 0.5  # LCM's timestep scaling, over its sigma_data
_RESTART_SIGMAS = (2.0, 0.1)  # Restart repeats the steps between these noise levels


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
    saves_x: bool = False  # the old latent moves into h1 instead of d, so that the next call can start from it again
    noise_span: tuple[float, float] | None = None  # for Brownian noise: its two sigmas, if they aren't this call's
    forecast: float | None = None  # set where the UNet is skipped; see forecast.py

    def coefficients(self, prediction: str) -> list[float]:
        sigma, c_in = self.sigma, 1 / math.hypot(1, self.sigma)
        to_x0 = (1.0, -sigma) if prediction == "eps" else (c_in**2, -sigma * c_in)
        to_d = to_x0 if self.d_is_x0 else ((1 - to_x0[0]) / sigma, -to_x0[1] / sigma)
        forecast = self.forecast or 0.0
        mixing = np.eye(4, 6, 1 if self.keeps_history else 0)
        if self.saves_x:
            mixing[1] = np.eye(6)[0]
        mixing[0] = [self.x, *self.history, *[0.0] * (4 - len(self.history)), self.noise]
        return Coefficients(c_in, self.timestep, *to_d, self.sigma_next, *to_x0, forecast, mixing.flat).joined()


def steps_of(grid: Grid) -> Iterator[tuple[int, float, float, float]]:
    for i, timestep in enumerate(grid.timesteps):
        yield i, float(timestep), float(grid.sigmas[i]), float(grid.sigmas[i + 1])


def ancestral_step(sigma: float, target: float, eta: float) -> tuple[float, float]:
    """Return the level that an ancestral step goes down to, and the noise that brings it back up to the target."""
    up = min(eta * target * math.sqrt(1 - (target / sigma) ** 2), target)
    return math.sqrt(target**2 - up**2), up


def euler(grid: Grid, eta: float) -> Iterator[SolverStep]:
    """Euler, or with eta ancestral Euler. DDIM is the same update on a different grid."""
    for _, timestep, sigma, target in steps_of(grid):
        down, up = ancestral_step(sigma, target, eta)
        yield SolverStep(timestep, sigma, target, history=[down - sigma], noise=up)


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


def restart(grid: Grid, eta: float) -> Iterator[SolverStep]:
    """Heun's method, which near the end adds noise and repeats some steps (Xu et al., arXiv:2306.14878).

    The counts are A1111's: no restart below 20 steps, one of 9 steps below 36, and then two of a quarter each.
    """
    total = len(grid.timesteps)
    if total < 20:
        return heun(grid, eta)
    length, repeats = (9, 1) if total < 36 else (total // 4, 2)
    levels = karras_sigmas(grid.sigmas[0], grid.sigmas[-2], total - length * repeats)
    top, bottom = (int(np.abs(levels - sigma).argmin()) for sigma in _RESTART_SIGMAS)
    descents = [levels]
    if top < bottom:
        again = karras_sigmas(levels[top], levels[bottom], length + 1)
        descents = [levels[: bottom + 1], *[again] * (repeats - 1), np.append(again, levels[bottom + 1 :])]
    descents[-1] = np.append(descents[-1], 0.0)
    steps: list[SolverStep] = []
    for sigmas in descents:
        if steps:
            added = math.sqrt(sigmas[0] ** 2 - steps[-1].sigma_next ** 2)
            steps[-1] = replace(steps[-1], sigma_next=float(sigmas[0]), noise=added)
        for sigma, target in itertools.pairwise(sigmas.tolist()):
            steps.append(SolverStep(grid.timestep_at(sigma), sigma, target, history=[target - sigma]))
            steps += [_corrector(grid.timestep_at(target), sigma, target)] if target else []
    return iter(steps)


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

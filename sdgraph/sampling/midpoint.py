"""Second-order solvers that call the UNet twice a step: at its start, and halfway through it in log sigma.

The first call moves the latent to the midpoint and saves the old latent in h1. The second call redoes the whole step
from that saved latent, with the estimate from the midpoint. The last step, to a sigma of 0, is a plain Euler step.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from .schedule import Grid
from .solvers import SolverStep, ancestral_step, steps_of


def dpm2(grid: Grid, eta: float) -> Iterator[SolverStep]:
    """DPM-Solver-2, or with eta its ancestral form."""
    for _, timestep, sigma, target in steps_of(grid):
        down, up = ancestral_step(sigma, target, eta)
        middle = math.sqrt(sigma * down)
        yield SolverStep(timestep, sigma, middle, history=[middle - sigma], saves_x=True)
        if target:
            yield SolverStep(grid.timestep_at(middle), middle, target, 0.0, [down - sigma, 1.0], up)


def dpmpp_2s_ancestral(grid: Grid, eta: float) -> Iterator[SolverStep]:
    for _, timestep, sigma, target in steps_of(grid):
        down, up = ancestral_step(sigma, target, eta)
        middle = math.sqrt(sigma * down)
        yield SolverStep(timestep, sigma, middle, middle / sigma, [1 - middle / sigma], d_is_x0=True, saves_x=True)
        if target:
            weights = [1 - down / sigma, down / sigma]
            yield SolverStep(grid.timestep_at(middle), middle, target, 0.0, weights, up, d_is_x0=True)


def dpmpp_sde(grid: Grid, eta: float) -> Iterator[SolverStep]:
    """Both calls add noise. The second call's noise spans the whole step, and so includes the first call's."""
    for _, timestep, sigma, target in steps_of(grid):
        middle = math.sqrt(sigma * target)
        down, up = ancestral_step(sigma, middle, eta)
        yield SolverStep(timestep, sigma, middle, down / sigma, [1 - down / sigma], up, d_is_x0=True, saves_x=True)
        if target:
            down, up = ancestral_step(sigma, target, eta)
            weights, span = [1 - down / sigma, down / sigma], (sigma, target)
            yield SolverStep(grid.timestep_at(middle), middle, target, 0.0, weights, up, d_is_x0=True, noise_span=span)

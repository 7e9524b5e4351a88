"""The DPM-Solver family and its relatives, whose steps are weighted sums of the last few estimates of the clean latent.

A step's length is measured in log sigma. Weights are vectors over the estimates, newest first.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .schedule import Grid
from .solvers import SolverStep, steps_of

_NEWEST, _OLDER, _OLDEST = np.eye(3)
_INTEGRATION_POINTS = 200


def _length(grid: Grid, step: int) -> float:
    return math.log(grid.sigmas[step] / grid.sigmas[step + 1])


def dpm_solver(grid: Grid, eta: float) -> Iterator[SolverStep]:
    return _dpm_2m(grid, 0.0, first_order_end=len(grid.timesteps) < 15 or not grid.sigmas[-1])


def dpmpp_2m(grid: Grid, eta: float) -> Iterator[SolverStep]:
    return _dpm_2m(grid, 0.0, first_order_end=True)


def dpmpp_2m_sde(grid: Grid, eta: float) -> Iterator[SolverStep]:
    return _dpm_2m(grid, eta, first_order_end=True)


def dpmpp_2m_sde_heun(grid: Grid, eta: float) -> Iterator[SolverStep]:
    """As DPM++ 2M SDE, but the slope's weight is its exact integral over the step, and not the midpoint rule's."""
    for i, timestep, sigma, target in steps_of(grid):
        kept, noise = _decay(sigma, target, eta)
        weights = (1 - kept) * _NEWEST
        if i > 0 and target:
            length = _length(grid, i)
            weights = weights + _moments(length * (1 + eta))[0] * length / _length(grid, i - 1) * (_NEWEST - _OLDER)
        yield SolverStep(timestep, sigma, target, kept, weights.tolist(), noise, d_is_x0=True)


def _dpm_2m(grid: Grid, eta: float, first_order_end: bool) -> Iterator[SolverStep]:
    for i, timestep, sigma, target in steps_of(grid):
        kept, noise = _decay(sigma, target, eta)
        lead = 0.0
        if i > 0 and not (first_order_end and i == len(grid.timesteps) - 1):
            lead = _length(grid, i) / (2 * _length(grid, i - 1))
        yield SolverStep(
            timestep, sigma, target, kept, [(1 - kept) * (1 + lead), -(1 - kept) * lead], noise, d_is_x0=True
        )


def _decay(sigma: float, target: float, eta: float) -> tuple[float, float]:
    """How much of the latent a step keeps, and how much noise it adds."""
    ratio = target / sigma
    return ratio ** (1 + eta), target * math.sqrt(1 - ratio ** (2 * eta))


def dpmpp_3m_sde(grid: Grid, eta: float) -> Iterator[SolverStep]:
    for i, timestep, sigma, target in steps_of(grid):
        kept, noise = _decay(sigma, target, eta)
        weights = (1 - kept) * _NEWEST
        if i > 0 and target:
            length = _length(grid, i)
            first, second = _moments(length * (1 + eta))
            near = _length(grid, i - 1) / length
            slope = (_NEWEST - _OLDER) / near
            weights = weights + first * slope
            if i > 1:
                far = _length(grid, i - 2) / length
                bend = (slope - (_OLDER - _OLDEST) / far) / (near + far)
                weights = weights + (first * near + second) * bend
        yield SolverStep(timestep, sigma, target, kept, weights.tolist(), noise, d_is_x0=True)


def _moments(length: float) -> tuple[float, float]:
    """Return a step's exponentially weighted integrals of t and of t^2 / 2, for t from 0 to 1."""
    first = 1 + math.expm1(-length) / length
    return first, 0.5 - first / length


def unipc(grid: Grid, eta: float) -> Iterator[SolverStep]:
    """Second order, with B(h) = e^h - 1. Each step corrects the one before it, and then predicts as DPM++ 2M does."""
    for i, predictor in enumerate(dpmpp_2m(grid, eta)):
        weights = np.array([*predictor.history, 0.0])
        if i > 0:
            weights += predictor.x * _correction(grid, i - 1)
        yield SolverStep(
            predictor.timestep, predictor.sigma, predictor.sigma_next, predictor.x, weights.tolist(), d_is_x0=True
        )


def _correction(grid: Grid, step: int) -> np.ndarray:
    """The corrector's result less the predictor's, once the estimate at the step's end is known."""
    length = _length(grid, step)
    gain, change = -math.expm1(-length), _NEWEST - _OLDER
    if step == 0:
        return gain * change / 2
    back = -_length(grid, step - 1) / length
    first, second = _moments(length)
    of_slope, of_change = np.linalg.solve(np.array([[1, 1], [back, 1]]), np.array([first, 2 * second]))
    return (of_slope - gain / 2) * (_OLDEST - _OLDER) / back + of_change * change


def res_multistep(grid: Grid, eta: float) -> Iterator[SolverStep]:
    """The second-order exponential integrator of Zhang, Song and Chen (arXiv:2308.02157)."""
    return dpmpp_2m_sde_heun(grid, 0.0)  # without noise, the two are the same method


def er_sde(grid: Grid, eta: float) -> Iterator[SolverStep]:
    """The third-order solver of Cui et al. for the extended reverse-time SDE (arXiv:2309.06169)."""
    for i, timestep, sigma, target in steps_of(grid):
        kept = _noise_scale(target) / _noise_scale(sigma)
        weights, step = (1 - kept) * _NEWEST, target - sigma
        if i > 0 and target:
            points = np.linspace(target, sigma, _INTEGRATION_POINTS, endpoint=False)
            shares = _noise_scale(target) / _noise_scale(points) * -step / _INTEGRATION_POINTS
            slope = (_NEWEST - _OLDER) / (sigma - grid.sigmas[i - 1])
            weights = weights + (step + shares.sum()) * slope
            if i > 1:
                earlier = (_OLDER - _OLDEST) / (grid.sigmas[i - 1] - grid.sigmas[i - 2])
                bend = 2 * (slope - earlier) / (sigma - grid.sigmas[i - 2])
                weights = weights + (step**2 / 2 + shares @ (points - sigma)) * bend
        noise = math.sqrt(max(target**2 - (sigma * kept) ** 2, 0))
        yield SolverStep(timestep, sigma, target, kept, weights.tolist(), noise, d_is_x0=True)


def _noise_scale(sigma: Any) -> Any:
    """The function that the authors of ER-SDE found best."""
    return sigma * (np.exp(sigma**0.3) + 10)

"""The samplers for rectified-flow models, whose latent is (1 - sigma) * clean + sigma * noise, for sigma from 1 to 0.

Each step is a weighted sum of the latent, of the last few estimates of the clean latent, and of fresh noise.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from . import multistep
from .schedule import Grid
from .solvers import SolverStep, steps_of

_NOISIEST = 0.9999  # at a sigma of 1, the ratio of noise to signal would be infinite


def _euler_ancestral(grid: Grid, eta: float) -> Iterator[SolverStep]:
    """Take an Euler step past the target, and add noise to get back to it."""
    for _, timestep, sigma, target in steps_of(grid):
        lowest = target * target / sigma
        kept, signal = lowest / sigma, (1 - target) / (1 - lowest)
        noise = math.sqrt(max(target**2 - (signal * lowest) ** 2, 0))
        yield SolverStep(timestep, sigma, target, signal * kept, [signal * (1 - kept)], noise, d_is_x0=True)


def _lcm(grid: Grid, eta: float) -> Iterator[SolverStep]:
    for _, timestep, sigma, target in steps_of(grid):
        yield SolverStep(timestep, sigma, target, 0.0, [1 - target], target, d_is_x0=True)


def _er_sde(grid: Grid, eta: float) -> Iterator[SolverStep]:
    """Divided by 1 - sigma, the latent is the clean one plus noise, which is what the solver for SD expects."""
    signals = 1 - np.minimum(grid.sigmas, _NOISIEST)
    steps = multistep.er_sde(replace(grid, sigmas=(1 - signals) / signals), eta)
    for step, before, after in zip(steps, signals, signals[1:], strict=False):
        history = [after * weight for weight in step.history]
        yield replace(step, x=step.x * after / before, history=history, noise=after * step.noise)


# Plain Euler isn't here, since diffusers' scheduler does that step itself. The differential equation in sigma is the
# same as SD's, so the solvers that add no noise need no change.
FLOW_SOLVERS: dict[str, Callable[[Grid, float], Iterator[SolverStep]]] = {
    "euler_a": _euler_ancestral,
    "dpmpp_2m": multistep.dpmpp_2m,
    "res_multistep": multistep.res_multistep,
    "er_sde": _er_sde,
    "lcm": _lcm,
}

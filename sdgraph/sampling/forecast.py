"""`--fast`: chooses the steps that skip the UNet and extrapolate from its last two outputs instead."""

from __future__ import annotations

import math
from dataclasses import replace

from .solvers import SolverStep

_EXACT_AT_START = 4  # the first steps decide the composition, and an error in them grows
_MANY_STEPS = 40


def with_forecasts(steps: list[SolverStep]) -> list[SolverStep]:
    interval = 3 if len(steps) >= _MANY_STEPS else 2
    planned: list[SolverStep] = []
    computed: list[float] = []
    for index, step in enumerate(steps):
        # Counting from the end makes the last step a computed one.
        if index < _EXACT_AT_START or (len(steps) - 1 - index) % interval == 0:
            computed.append(step.sigma)
            planned.append(step)
        else:
            older, newer = computed[-2:]
            # Heun calls twice at one noise level, which gives no slope.
            distance = math.log(step.sigma / newer) / math.log(newer / older) if newer != older else 0.0
            planned.append(replace(step, forecast=distance))
    return planned

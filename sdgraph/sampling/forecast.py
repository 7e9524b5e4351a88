"""`--fast`: chooses the steps that skip the UNet and extrapolate from its last two outputs instead."""

from __future__ import annotations

import math
from dataclasses import replace

from .solvers import SolverStep

_EXACT_AT_START = 4  # the first steps decide the composition, and an error in them grows
_MANY_STEPS = 40
_RISE = 1.001  # a smaller rise of sigma is a rounding error


def with_forecasts(steps: list[SolverStep]) -> list[SolverStep]:
    interval = 3 if len(steps) >= _MANY_STEPS else 2
    planned: list[SolverStep] = []
    computed: list[float] = []
    for index, step in enumerate(steps):
        if index and step.sigma > steps[index - 1].sigma * _RISE:  # Restart has added noise, so the trend starts anew
            computed.clear()
        # Counting from the end makes the last step a computed one.
        if index < _EXACT_AT_START or len(computed) < 2 or (len(steps) - 1 - index) % interval == 0:
            computed.append(step.sigma)
            planned.append(step)
        else:
            older, newer = computed[-2:]
            # Heun and the ancestral midpoint solvers call twice at one noise level, which gives no slope.
            distance = 0.0 if math.isclose(newer, older) else math.log(step.sigma / newer) / math.log(newer / older)
            planned.append(replace(step, forecast=distance))
    return planned

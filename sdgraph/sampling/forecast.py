"""`--fast`: which steps skip the UNet, and how far they extrapolate its last two answers."""

from __future__ import annotations

import math
from dataclasses import replace

from .solvers import Row

_EXACT_AT_START = 4  # the layout is settled here, and errors grow from then on
_MANY_STEPS = 40


def with_forecasts(rows: list[Row]) -> list[Row]:
    interval = 3 if len(rows) >= _MANY_STEPS else 2
    planned: list[Row] = []
    computed: list[float] = []
    for index, row in enumerate(rows):
        # Counting from the end makes the last step a computed one.
        if index < _EXACT_AT_START or (len(rows) - 1 - index) % interval == 0:
            computed.append(row.sigma)
            planned.append(row)
        else:
            older, newer = computed[-2:]
            # Heun calls twice at one noise level, which gives no slope.
            reach = math.log(row.sigma / newer) / math.log(newer / older) if newer != older else 0.0
            planned.append(replace(row, forecast=reach))
    return planned

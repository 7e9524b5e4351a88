"""Parses the settings that hold several numbers: a list of sigmas, a range of steps, and sizes."""

from __future__ import annotations

import itertools
import re
from typing import Any

from sdgraph._errors import InputError
from sdgraph.sampling.schedule import SCHEDULES

# The `schedule` setting for A1111's "Uniform". A1111's DDIM, PLMS and UniPC keep their own timesteps under that name,
# so it differs from our "uniform". `Settings.resolved` replaces it once the model is known.
A1111_UNIFORM = "a1111_uniform"
_SMALLEST_SIGMA, _LARGEST_SIGMA = 1e-4, 1e5


def _numbers(value: Any) -> tuple[float, ...]:
    """Return the numbers in a text or a sequence, or () if the value is not a list of numbers."""
    try:
        return tuple(map(float, re.findall(r"[^\s,\[\]]+", value) if isinstance(value, str) else value))
    except (ValueError, TypeError, OverflowError):
        return ()


def parse_schedule(value: Any) -> str | tuple[float, ...]:
    if isinstance(value, str) and value in (*SCHEDULES, A1111_UNIFORM):
        return value
    if not (sigmas := _numbers(value)):
        raise InputError(f"unknown schedule {value!r:.80}; choose from {', '.join(SCHEDULES)}, or list sigmas")
    sigmas = sigmas[:-1] if len(sigmas) > 1 and sigmas[-1] == 0 else sigmas
    is_decreasing = all(earlier > later for earlier, later in itertools.pairwise(sigmas))
    if not (is_decreasing and _SMALLEST_SIGMA <= sigmas[-1] <= sigmas[0] <= _LARGEST_SIGMA):
        raise InputError(f"sigmas must fall, within {_LARGEST_SIGMA:g} to {_SMALLEST_SIGMA:g}, as in 14.6,3.9,1.4,0.4")
    return sigmas


def parse_interval(value: Any) -> tuple[float, ...]:
    ends = _numbers(value)
    if len(ends) != 2 or not 0 <= ends[0] < ends[1] <= 1:
        raise InputError(f"the guidance interval must be two rising fractions, as in 0.1,0.7, not {value!r:.80}")
    return ends


def parse_pair(value: Any) -> tuple[int, ...]:
    pair = _numbers(value)
    if len(pair) != 2 or not all(0 <= number < 1e6 and number.is_integer() for number in pair):
        raise InputError(
            f"a size or position must be two whole numbers, height first, as in 768,512, not {value!r:.80}"
        )
    return tuple(map(int, pair))

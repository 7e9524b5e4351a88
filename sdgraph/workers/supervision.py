"""The settings of supervision."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass

from sdgraph._errors import InputError


@dataclass(frozen=True)
class Supervision:
    capture_timeout: float = 3600.0  # seconds of silence allowed in start-up, loading and capture
    step_timeout: float = 900.0  # and at any other time
    debug: bool = False
    has_flags: bool = True  # advice names flags, and not the library's arguments
    retry_after: float = math.inf  # seconds until a stage that crashes moved down gets another try

    def __post_init__(self) -> None:
        limits = (self.capture_timeout, self.step_timeout)
        if not all(isinstance(limit, numbers.Real) and 0 < float(limit) < 1e7 for limit in limits):
            raise InputError("a timeout must be a positive number of seconds, below ten million")

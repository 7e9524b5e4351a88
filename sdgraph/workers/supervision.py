"""Timeouts and other settings for supervising a worker process."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass, field

from sdgraph._errors import InputError
from sdgraph.reporting.faults import budget_seconds


@dataclass(frozen=True)
class Supervision:
    capture_timeout: float = 3600.0  # the longest wait for a message from the worker in start-up, loading and capture
    step_timeout: float = 900.0  # the longest wait at any other time; both are in seconds
    debug: bool = False
    has_flags: bool = True  # advice in errors names command-line flags; if False, the library's arguments
    # After crashes have demoted a stage to a slower backend, the seconds to wait before trying the faster one again.
    # The wait doubles with each retry. The default is never.
    retry_after: float = math.inf
    bisection_seconds: float = field(default_factory=budget_seconds)  # for all the graphs that crash or hang a worker

    def __post_init__(self) -> None:
        limits = (self.capture_timeout, self.step_timeout)
        if not all(isinstance(limit, numbers.Real) and 0 < float(limit) < 1e7 for limit in limits):
            raise InputError("a timeout must be a positive number of seconds, below ten million")

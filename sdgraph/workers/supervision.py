"""The settings of supervision."""

from __future__ import annotations

from dataclasses import dataclass

from sdgraph._errors import InputError


@dataclass(frozen=True)
class Supervision:
    capture_timeout: float = 3600.0  # seconds of silence allowed in start-up, loading and capture
    step_timeout: float = 900.0  # and at any other time
    debug: bool = False
    has_flags: bool = True  # advice names flags, and not the library's arguments

    def __post_init__(self) -> None:
        if not all(0 < seconds < 1e7 for seconds in (self.capture_timeout, self.step_timeout)):
            raise InputError("a timeout must be a positive number of seconds, below ten million")

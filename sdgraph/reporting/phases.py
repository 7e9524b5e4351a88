"""Measures how long each phase of start-up takes: import, load, trace, pack and check."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from .events import Events, PhaseEntered


class Phases:
    """A phase that runs inside another is not counted for the outer one."""

    def __init__(self, events: Events) -> None:
        self._events, self._thread = events, threading.local()
        self.seconds = dict.fromkeys(("import", "load", "trace", "pack", "check"), 0.0)

    @contextmanager
    def doing(self, phase: str) -> Iterator[None]:
        outer = self._switch(phase)
        try:
            yield
        finally:
            self._switch(outer)

    def _switch(self, phase: str) -> str:
        now = time.perf_counter()
        before, since = getattr(self._thread, "present", ("", now))
        if before:
            self.seconds[before] += now - since
        self._thread.present = (phase, now)
        self._events.send(PhaseEntered(phase))
        return before

"""A runner's bounded set of live programs. It owns none, so a module that is deleted takes its own along."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict, deque

from sdgraph.reporting.report import StageRecord

from .capture import Capture

_MOST_RECORDS = 1000
# Under a memory limit. A program's graphs take about 16 kB of Python objects for each operator.
_MOST_OPERATORS, _STAGES_OF_A_REQUEST = 4000, 5


def _close_if_idle(capture: Capture) -> None:
    """Another thread may be replaying it, if it is on another device than the caller's."""
    lock = capture.stage.device.lock
    if lock.acquire(blocking=False):
        try:
            capture.close()
        finally:
            lock.release()


class ProgramCache:
    def __init__(self, limit: int) -> None:
        self.records: deque[StageRecord] = deque(maxlen=_MOST_RECORDS)
        self._limit, self._lock = limit, threading.RLock()
        self.saves_memory = False
        self._used: OrderedDict[weakref.ref[Capture], None] = OrderedDict()  # the one unused for longest is first

    def touch(self, capture: Capture) -> None:
        with self._lock:
            self._used[key := weakref.ref(capture)] = None
            self._used.move_to_end(key)

    def live(self) -> list[Capture]:
        with self._lock:
            captures = [capture for key in self._used if (capture := key()) and capture.program is not None]
            self._used = OrderedDict.fromkeys(map(weakref.ref, captures))
            return captures

    def make_room(self) -> None:
        """Call it before a capture: freeing a device graph during one would cut it short."""
        captures = self.live()
        for oldest in captures:
            kept = [capture for capture in captures if capture.program is not None]
            operators = sum(getattr(capture.program, "facts", {}).get("operators", 0) for capture in kept)
            is_too_large = self.saves_memory and len(kept) > _STAGES_OF_A_REQUEST and operators > _MOST_OPERATORS
            if len(kept) < self._limit and not is_too_large:
                return
            _close_if_idle(oldest)

    def close_all(self) -> None:
        for capture in self.live():
            _close_if_idle(capture)

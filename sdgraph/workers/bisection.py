"""Runs a bisection in other processes, under deadlines, after a worker has crashed or hung in a build.

A trial that crashes or hangs ends its process. The next process is told the outcomes so far, and goes on from there.
No two of these processes run at the same time, since some devices can be opened by only one.
"""

from __future__ import annotations

import logging
import math
import queue
import time
from collections.abc import Callable

from sdgraph.api.options import ModelOptions
from sdgraph.reporting.events import BuildStarted, TrialEnded, TrialStarted
from sdgraph.reporting.faults import CRASHES, HANGS, RAISES, BisectionResult, Failure

from .messages import Done, Failed, WorkerCall
from .process import WorkerProcess

log = logging.getLogger("sdgraph")

# In the search for a hang, a trial that takes longer than this counts as hung.
_TRIAL_SECONDS, _TRIAL_SECONDS_PER_OPERATOR = 30.0, 0.1


class _ProcessEnded(Exception):
    """A trial has cost its process. `failure` is None if the trial was only stopped because the budget was spent."""

    def __init__(self, failure: Failure | None) -> None:
        self.failure = failure


class SupervisedBisection:
    def __init__(self, build: BuildStarted, options: ModelOptions, has_hung: bool, timeout: float, seconds: float):
        """`timeout` is the longest that a process may be silent. `seconds` is the budget, which may be infinite."""
        self._build, self._options, self._has_hung, self._timeout = build, options, has_hung, timeout
        self._deadline = time.monotonic() + seconds
        self._outcomes: list[Failure | None] = []

    def run(self, new_process: Callable[[], WorkerProcess]) -> BisectionResult | None:
        """Return None if the search itself fails."""
        while True:
            # With no time left, a process makes no new trial. It only reports and remembers what has been found.
            process, seconds = new_process(), self._deadline - time.monotonic()
            try:
                process.send(WorkerCall(0, "bisect", (self._options, self._build, seconds, self._outcomes)))
                return self._follow(process)
            except _ProcessEnded as ended:
                self._outcomes += [ended.failure] if ended.failure else []
            finally:
                process.kill()

    def _follow(self, process: WorkerProcess) -> BisectionResult | None:
        """Note each trial's outcome until the process returns the result. Raise if a trial ends the process."""
        trial: TrialStarted | None = None
        while True:
            limit = self._limit_of(trial)
            try:
                received = process.receive(limit)
            except queue.Empty:
                if trial is None:
                    return None
                is_hang = self._has_hung or limit == self._timeout  # otherwise the limit was the rest of the budget
                raise _ProcessEnded(Failure(HANGS, f"it was silent for {limit:g} s") if is_hang else None) from None
            if received is None:
                what, other_cause = process.ending()
                if trial and not other_cause:  # such as a lack of memory, or somebody's kill
                    raise _ProcessEnded(Failure(CRASHES, f"the process {what}"))
                return None
            _, reply = received
            match reply:
                case TrialStarted() as started:
                    trial = started
                case TrialEnded(failure):
                    trial = None
                    self._outcomes.append(failure)
                case Done(result):
                    return result
                case Failed(outcome, message, traceback):
                    if trial and outcome == "lost":  # the device has stopped working
                        raise _ProcessEnded(Failure(RAISES, message))
                    log.debug("the bisection failed: %s", traceback)
                    return None

    def _limit_of(self, trial: TrialStarted | None) -> float:
        if trial is None or self._deadline == math.inf:
            return self._timeout
        if self._has_hung:
            return min(self._timeout, _TRIAL_SECONDS + _TRIAL_SECONDS_PER_OPERATOR * trial.operators)
        return min(self._timeout, max(self._deadline - time.monotonic(), 1.0))

"""One source's programs that are being built on another thread."""

from __future__ import annotations

import traceback
from collections.abc import Iterator

from sdgraph.runtime.core.aside import Abandoned, Job
from sdgraph.runtime.core.program import Backend
from sdgraph.runtime.weights.store import poll_weights

from .attempt import Attempt
from .capture import Capture
from .entry import Entry

_MOST_JOBS = 4


class Background:
    def __init__(self) -> None:
        self._building: list[Entry] = []

    @property
    def is_full(self) -> bool:
        return len(self._building) >= _MOST_JOBS

    def start(self, entry: Entry, attempt: Attempt, backend: Backend) -> None:
        def work() -> Capture:
            try:
                capture = attempt.build_aside(backend, entry.trusts_cache)
            except Exception as error:
                poll_weights(attempt.stage.weights.records)
                if attempt.stage.weights.have_changed:  # the check compared old weights with new ones
                    raise Abandoned from None
                traceback.clear_frames(error.__traceback__)  # they hold the failed attempt's tensors
                raise
            entry.record.capture_seconds += capture.account.seconds
            entry.count(capture)
            return capture

        self._building.append(entry)
        entry.job = Job(work)

    def finished(self) -> Iterator[tuple[Entry, Capture]]:
        """A job that failed stays with its entry, for that entry's next call."""
        for entry in list(self._building):
            if entry.job is None or entry.job.outcome.done():
                if entry.job and entry.job.outcome.cancelled():
                    entry.job = None
                elif entry.job and entry.job.outcome.exception() is None:
                    capture, entry.job = entry.job.outcome.result(), None
                    yield entry, capture
                self._building.remove(entry)

    def raise_failure(self, entry: Entry) -> None:
        if entry.job and entry not in self._building:
            job, entry.job = entry.job, None
            job.outcome.result()

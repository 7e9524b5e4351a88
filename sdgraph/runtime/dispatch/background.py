"""One source's programs that are being built on another thread."""

from __future__ import annotations

import traceback
from collections.abc import Iterator

from sdgraph.runtime.core.aside import Job
from sdgraph.runtime.core.program import Backend
from sdgraph.runtime.core.source import Source

from .attempt import Attempt
from .capture import Capture
from .entry import Entry

_MOST_JOBS = 4


class Background:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._building: list[Entry] = []

    @property
    def is_full(self) -> bool:
        return len(self._building) >= _MOST_JOBS

    def start(self, entry: Entry, attempt: Attempt, backend: Backend) -> None:
        def work() -> Capture:
            try:
                capture = attempt.build_aside(backend, entry.trusts_cache)
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # they hold the failed attempt's tensors
                raise
            entry.record.capture_seconds += capture.account.seconds
            entry.count(capture)
            return capture

        entry.job, entry.job_edition = Job(work), self._source.packed.edition
        self._building.append(entry)

    def finished(self) -> Iterator[tuple[Entry, Capture]]:
        """A job that failed stays with its entry, for that entry's next call."""
        for entry in list(self._building):
            if entry.job is None or entry.job.outcome.done():
                self._building.remove(entry)
                if entry.job and entry.job.outcome.exception() is None:
                    capture, entry.job = entry.job.outcome.result(), None
                    yield entry, capture

    def raise_failure(self, entry: Entry) -> None:
        if entry.job and entry not in self._building:
            job, entry.job = entry.job, None
            if entry.job_edition == self._source.packed.edition:  # else the weights changed under it
                job.outcome.result()

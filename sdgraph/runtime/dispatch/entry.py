"""One source at one key: its place on the ladder, and its programs."""

from __future__ import annotations

from dataclasses import dataclass, field

from sdgraph.reporting.report import StageRecord
from sdgraph.runtime.core.aside import Job
from sdgraph.runtime.core.call import Call
from sdgraph.runtime.rungs import EAGER, HOST

from .capture import Capture
from .patience import Pause


@dataclass(eq=False)
class Entry:
    record: StageRecord
    rungs: list[str]  # the present one, then those below
    said: set[str]  # what was logged of its source, so as not to log it again
    changed: str | None = None  # why its next capture is not its first
    captures: list[Capture] = field(default_factory=list)  # several only if numbers decide the graph
    former_rungs: list[str] | None = None  # those left for the source's own fault, which a change may cure
    pause: Pause = field(default_factory=Pause)
    job: Job | None = None
    eager_works: bool = False
    is_exact: bool = False  # 16-bit products have failed its check
    trusts_cache: bool = True  # if not, its next program is checked whatever the disk cache says
    eager_seconds: float = 0.0  # since its last capture

    @property
    def is_eager(self) -> bool:
        return self.rungs[0] in (EAGER, HOST)

    @property
    def eager_rungs(self) -> list[str]:
        return [rung for rung in self.rungs if rung in (EAGER, HOST)]

    def fitting(self, call: Call) -> Capture | None:
        """The program that is valid for the call's numbers."""
        self.captures = [capture for capture in self.captures if capture.program is not None]
        return next((capture for capture in self.captures if capture.stage.binding.bind(call.numbers)), None)

    def add(self, capture: Capture) -> None:
        for old in self.captures:
            if old.stage.binding.free < capture.stage.binding.free:  # the new one takes more numbers as inputs
                old.close()
        self.captures.append(capture)
        self.record.backend, self.record.eager_because = self.rungs[0], None
        self.trusts_cache, self.eager_seconds = True, 0.0

    def count(self, capture: Capture) -> None:
        record = self.record
        record.captures += 1
        record.arithmetic = capture.arithmetic
        record.check, record.error_against_eager = capture.check, capture.error
        record.graph, record.facts = capture.stage.origin, dict(getattr(capture.program, "facts", {}))

    def close(self) -> None:
        if self.job:
            self.job.is_abandoned, self.job = True, None
        for capture in self.captures:
            capture.close()
        self.captures = []

    def is_news(self, text: str) -> bool:
        """Texts that differ only in their digits count as one."""
        text = "".join(letter for letter in text if not letter.isdigit())
        is_new = text not in self.said
        self.said.add(text)
        return is_new

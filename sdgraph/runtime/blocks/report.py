"""Sums up how the blocks answered one call of a stage, for that stage's entry in the report."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from sdgraph.reporting.report import BlockRecord, StageRecord
from sdgraph.runtime.cache import Capture
from sdgraph.runtime.siblings import BlockRegistry
from sdgraph.runtime.trace.work import WorkCounter


class Answer(NamedTuple):
    """How a dispatcher answered its latest call."""

    backend: str | None  # None if it ran by block
    capture: Capture | None = None
    was_built: bool = False


class StageRun:
    """One call of a stage that runs by block. With `counts_work`, it also counts what is computed eagerly."""

    def __init__(self, registry: BlockRegistry, counts_work: bool) -> None:
        self.registry, self.counter = registry, WorkCounter() if counts_work else None
        self.answers: list[tuple[nn.Module, Answer]] = []  # for each call of a block

    def report_to(self, record: StageRecord) -> bool:
        """Add this call to the stage's entry in the report. Return whether `captured_share` may still change."""
        for block, answer in self.answers:
            if answer.backend:
                key = (type(block).__name__, answer.backend)
                row = record.blocks.get(key) or record.blocks.setdefault(key, BlockRecord(*key))
                row.note(id(block), replayed=answer.capture is not None and not answer.was_built)
        captures = [answer.capture for _, answer in self.answers if answer.capture]
        built = [answer.capture for _, answer in self.answers if answer.capture and answer.was_built]
        is_capture = any(
            capture.specialization.graph_origin != "resized" and not capture.is_rebound for capture in built
        )
        record.rebinds += any(capture.is_rebound for capture in built)
        record.captures += is_capture
        record.replays += bool(captures) and not is_capture
        record.eager_calls += not captures
        if built:
            _describe(record, built)
        in_programs = sum(capture.multiplications for capture in captures)
        if self.counter and (total := in_programs + self.counter.multiplications):  # a step cache may skip all work
            replayed = sum(capture.multiplications * capture.captured_share for capture in captures)
            record.captured_share = round(replayed / total, 4)
        return bool(built) or not captures


class _Running(threading.local):
    run: StageRun | None = None  # of the innermost stage that this thread is running by block


running = _Running()


def _describe(record: StageRecord, built: list[Capture]) -> None:
    """Give a stage's entry in the report the least favourable facts of its blocks' programs."""
    record.backend, record.eager_because = Counter(one.backend for one in built).most_common(1)[0][0], None
    record.capture_seconds += sum(capture.build_seconds for capture in built)
    record.float32_check_seconds += sum(capture.float32_check_seconds for capture in built)
    record.graph = _first_of(
        ("traced", "cache", "resized", "not traced"), [c.specialization.graph_origin for c in built]
    )
    record.check = _first_of(("unchecked", "passed", "cached"), [capture.check for capture in built])
    record.arithmetic = next((c.arithmetic for c in built if c.specialization.arithmetic), built[0].arithmetic)
    if any(capture.program.facts.get("recorded") is False for capture in built):
        record.facts["recorded"] = False
    record.error_against_eager = max((capture.error for capture in built if capture.error is not None), default=None)


def _first_of(order: Sequence[str], values: Sequence[str]) -> str:
    return min(values, key=order.index)

"""When a program is checked: once for each graph, as the disk cache remembers, and again if it may miss a write."""

from __future__ import annotations

import logging

from sdgraph.host.disk_cache import digest
from sdgraph.runtime.core import verify
from sdgraph.runtime.graph.structure import Tensors

from .check import Check
from .eager_call import EagerCall
from .entry import Entry, graph_mode

log = logging.getLogger("sdgraph")


class Verdict:
    def __init__(self, entry: Entry, backend: str, check: Check) -> None:
        stage = entry.stage
        self._entry, self._backend, self._check = entry, backend, check
        self._key = stage.identity and digest(stage.identity, backend, stage.device.arithmetic)
        known = self._key and not entry.distrusts_cache and stage.cache.read_json("verdict", self._key, dict)
        self._passed: dict[str, float] = known or {}  # each fingerprint's error

    def prepare(self) -> None:
        """Run eager before the build if it will be needed, so that the two don't need their memory at once."""
        if not self._passed:
            self._check.expected()

    def reach(self, inputs: Tensors, outputs: Tensors) -> None:
        """Record how the entry's new program fared, or raise. It gave these outputs for the call's inputs."""
        entry, check, record = self._entry, self._check, self._entry.record
        fingerprint = getattr(entry.program, "fingerprint", "")
        expected = None if fingerprint in self._passed else check.expected()
        if (expected is not None or entry.may_miss_writes) and check.inputs is not inputs:
            outputs = entry.run_and_wait(check.inputs)
        if fingerprint in self._passed:
            record.check, record.error_against_eager = "cached", self._passed[fingerprint]
        elif expected is None:
            record.check, record.error_against_eager = "unchecked", None
            log.warning("%s [%s] is unchecked: there is no memory to run it eagerly", record.stage, record.shape)
        else:
            with graph_mode():
                error = check.judge(entry.run_and_wait, outputs)
            record.check, record.error_against_eager = "passed", error
            if self._key and fingerprint and verify.are_finite(expected):  # NaN proves nothing
                label = f"{record.stage} {record.shape} on {self._backend}"
                entry.stage.cache.write_json("verdict", self._key, self._passed | {fingerprint: error}, label)
        entry.distrusts_cache = False
        if entry.may_miss_writes:
            _remember(entry, [tensor.clone() for tensor in check.inputs], outputs)


def recheck(entry: Entry) -> None:
    """Refresh the program, and drop it if it may have missed the new weights. Raise if it surely did."""
    assert entry.last_checked is not None
    inputs, before = entry.last_checked
    entry.refresh()
    check = Check(entry.stage, EagerCall(entry.stage, inputs), probing=False)
    after = entry.run_and_wait(inputs)
    if (expected := check.expected()) is not None:
        try:
            check.compare(after)
        except verify.MismatchError as error:
            _start_over(entry)
            raise verify.MissedWriteError(f"after a change of weights, {error}") from error
    # A small edit hides in the rounding, so the program stays only on better evidence.
    if unrecorded := getattr(entry.program, "run_unrecorded", None):
        with graph_mode():
            is_current = verify.are_identical(after, unrecorded(inputs))
    else:
        has_moved = not verify.are_identical(after, before)
        is_current = expected is not None and (has_moved or verify.are_identical(after, expected))
    if is_current:
        _remember(entry, inputs, after)
    else:
        _start_over(entry)


def _remember(entry: Entry, inputs: Tensors, outputs: Tensors) -> None:
    entry.last_checked = inputs, [tensor.to("cpu", copy=True) for tensor in outputs]


def _start_over(entry: Entry) -> None:
    entry.close()
    entry.stage.source.packed.clear()
    entry.distrusts_cache = True
    entry.record.rebuilds += 1

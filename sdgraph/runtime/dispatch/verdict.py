"""When a program is checked: once for each graph, as the disk cache remembers, and again if it may miss a write."""

from __future__ import annotations

from sdgraph.host.disk_cache import digest
from sdgraph.runtime.core import verify
from sdgraph.runtime.core.device import graph_mode
from sdgraph.runtime.core.stage import Stage, describe_shapes
from sdgraph.runtime.graph.structure import Tensors

from .capture import Capture
from .check import Check
from .eager_call import EagerCall


class Verdict:
    def __init__(self, stage: Stage, backend: str, check: Check, trusts_cache: bool) -> None:
        self._stage, self._backend, self._check = stage, backend, check
        self._key = stage.identity and digest(stage.identity, backend, stage.device.arithmetic, stage.device.precision)
        known = self._key and trusts_cache and stage.cache.read_json("verdict", self._key, dict)
        self._passed: dict[str, float] = known or {}  # each fingerprint's error

    @property
    def is_known(self) -> bool:
        return bool(self._passed)

    def reach(self, capture: Capture, inputs: Tensors, outputs: Tensors) -> None:
        """Record how a new program fared, or raise. It gave these outputs for the call's inputs."""
        check, fingerprint = self._check, getattr(capture.program, "fingerprint", "")
        expected = None if fingerprint in self._passed else check.expected()
        if (expected is not None or capture.may_miss_writes) and check.inputs is not inputs:
            outputs = capture.run_and_wait(check.inputs)
        if fingerprint in self._passed:
            capture.check, capture.error = "cached", self._passed[fingerprint]
        elif expected is not None:
            with graph_mode():
                error = check.judge(capture.run_and_wait, outputs, capture.result)
            capture.check, capture.error = "passed", error
            if self._key and fingerprint and verify.are_finite(expected):  # NaN proves nothing
                label = f"{self._stage.source.name} {describe_shapes(inputs)} on {self._backend}"
                self._stage.cache.write_json("verdict", self._key, self._passed | {fingerprint: error}, label)
        if capture.may_miss_writes:
            _remember(capture, [tensor.clone() for tensor in check.inputs], outputs)


def recheck(capture: Capture) -> bool:
    """Refresh the program. Return False if it may have missed the new weights, and raise if it surely did."""
    assert capture.last_checked is not None
    stage, (inputs, before) = capture.stage, capture.last_checked
    stage.release()
    capture.refresh()
    check = Check(stage, EagerCall(stage, inputs), probing=False)
    after = capture.run_and_wait(inputs)
    with graph_mode():
        if (expected := check.expected()) is not None:
            try:
                check.compare(after)
            except verify.MismatchError as error:
                raise verify.MissedWriteError(f"after a change of weights, {error}") from error
        # A small edit hides in the rounding, so the program stays only on better evidence.
        if unrecorded := getattr(capture.program, "run_unrecorded", None):
            is_current = verify.are_identical(after, unrecorded(inputs))
        else:
            has_moved = not verify.are_identical(after, before)
            is_current = expected is not None and (has_moved or verify.are_identical(after, expected))
    stage.release()
    _remember(capture, inputs, after)
    return is_current


def _remember(capture: Capture, inputs: Tensors, outputs: Tensors) -> None:
    capture.last_checked = inputs, [tensor.to("cpu", copy=True) for tensor in outputs]

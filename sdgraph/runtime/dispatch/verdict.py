"""When a program is checked: once for each graph, as the disk cache remembers, and again if it may miss a write."""

from __future__ import annotations

import logging
from typing import Any

from sdgraph.host.disk_cache import digest
from sdgraph.runtime.core import aside, verify
from sdgraph.runtime.core.device import graph_mode
from sdgraph.runtime.core.stage import Stage, describe_shapes
from sdgraph.runtime.graph.structure import Tensors
from sdgraph.runtime.weights.store import poll_weights

from .capture import Capture
from .check import Check
from .eager_call import EagerCall
from .rounding import Magnitudes, RoundingGuard

log = logging.getLogger("sdgraph")


_MOST_ROUNDING_FAILURES = 3  # then the program is built again with exact products


class Verdict:
    def __init__(self, stage: Stage, backend: str, check: Check, trusts_cache: bool) -> None:
        self._stage, self._backend, self._check = stage, backend, check
        device, weights = stage.device, stage.weights.records
        # The error of 16-bit products depends on the weights' values, so another checkpoint proves nothing.
        is_rounded = stage.identity and not stage.is_exact and backend == "fx" and device.narrow_products(check.dtype)
        values = [weight.content_hash() for weight in weights] if is_rounded else None
        self._key = stage.identity and digest(stage.identity, backend, device.arithmetic, device.precision, values)
        known = self._key and trusts_cache and stage.cache.read_json("verdict", self._key, dict)
        self._passed: dict[str, Any] = known or {}  # for each fingerprint: its error, and RoundingGuard.checked

    @property
    def is_known(self) -> bool:
        return bool(self._passed)

    def reach(self, capture: Capture, inputs: Tensors, outputs: Tensors) -> None:
        """Record how a program fared, or raise. It gave these outputs for the call's inputs."""
        check, stage, fingerprint = self._check, self._stage, getattr(capture.program, "fingerprint", "")
        expected = None if fingerprint in self._passed else check.expected()
        if (expected is not None or capture.may_miss_writes) and check.inputs is not inputs:
            outputs = capture.run_and_wait(check.inputs)
        guard = RoundingGuard(stage.weights.seen_versions)
        if fingerprint in self._passed:
            capture.check, (capture.error, guard.checked) = "cached", self._passed[fingerprint]
        elif expected is not None:
            with graph_mode():
                error = check.judge(capture.run_and_wait, outputs, capture.result)
            capture.check, capture.error = "passed", error
            if stage.arithmetic:
                guard.add(Magnitudes.of(check.inputs, outputs), check.headroom(error))
            if verify.are_finite(expected):  # NaN proves nothing
                self.store(capture, guard, inputs)
        capture.rounding = guard if stage.arithmetic and capture.check != "unchecked" else None
        if capture.may_miss_writes:
            _remember(capture, [tensor.clone() for tensor in check.inputs], outputs)

    def store(self, capture: Capture, guard: RoundingGuard, inputs: Tensors) -> None:
        stage, fingerprint = self._stage, getattr(capture.program, "fingerprint", "")
        if aside.is_aside():  # the caller may have changed the weights during the check
            poll_weights(stage.weights.records)
        if self._key and fingerprint and not stage.weights.have_changed:
            label = f"{stage.source.name} {describe_shapes(inputs)} on {self._backend}"
            passed = self._passed | {fingerprint: [capture.error, guard.checked]}
            stage.cache.write_json("verdict", self._key, passed, label)


def needs_rounding_check(capture: Capture, inputs: Tensors, outputs: Tensors) -> bool:
    guard, stage = capture.rounding, capture.stage
    if guard is None:
        return False
    if guard.versions != stage.weights.seen_versions:
        return True
    # The sampler step is checked on inputs of its own. A sampler gives it only latents with the noise that it expects.
    return stage.source.probes is None and not guard.covers(Magnitudes.of(inputs, outputs))


def check_rounding(capture: Capture, backend: str, inputs: Tensors, outputs: Tensors) -> Tensors:
    """Compare a 16-bit program with eager again. Return its outputs, or eager's if its own are too far from those."""
    stage = capture.stage
    assert capture.rounding and stage.arithmetic
    check = Check(stage, EagerCall(stage, inputs))
    verdict = Verdict(stage, backend, check, trusts_cache=True)
    has_new_weights = capture.rounding.versions != stage.weights.seen_versions
    try:
        if has_new_weights:
            verdict.reach(capture, inputs, outputs)
            has_new_weights = False
        with graph_mode():
            if needs_rounding_check(capture, inputs, outputs) and check.expected() is not None:
                capture.rounding.add(Magnitudes.of(inputs, outputs), check.headroom(check.compare(outputs)))
                verdict.store(capture, capture.rounding, inputs)
        return outputs
    except verify.MismatchError as error:
        capture.rounding.failures += 1
        if has_new_weights or capture.rounding.failures >= _MOST_ROUNDING_FAILURES:
            capture.close()
            raise verify.TooCoarseError(stage.arithmetic.name, error) from error
        log.info("%s answers one call eagerly: with %s products, %s", stage.source.name, stage.arithmetic.name, error)
        return [tensor.clone() for tensor in check.expected() or ()]
    finally:
        stage.release()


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

"""When a program is checked against eager: once when it is built, unless the disk cache or a sibling block has the
result, and again when the weights or the inputs change in a way that the first check says nothing about.

A program has *coarse* products if it rounds the operands of matrix products, as the CPU's int16 kernels do. Its error
then depends on the values of its weights and inputs.
"""

import functools
import logging
from typing import Any

from sdgraph.host.disk_cache import digest

from . import background
from .cache import Capture
from .check import Check, EagerRun, MismatchError, TooCoarseError, are_finite, are_identical
from .checked_range import CheckedRange, samples_of
from .program import graph_mode
from .signature import Tensors, describe_shapes
from .specialization import Specialization
from .weights.weight import poll_weights

log = logging.getLogger("sdgraph")

_MOST_FAILED_CALLS = 3  # after this many calls that int16 products were too coarse for, exact ones are used


class MissedWriteError(RuntimeError):
    """A program went on reading a weight's old values."""


class Validation:
    """One check of one backend's program, and its entry in the disk cache."""

    def __init__(self, specialization: Specialization, backend: str, check: Check, trusts_cache: bool = True) -> None:
        self._specialization, self._backend, self._check = specialization, backend, check
        self._trusts_cache, shared = trusts_cache, specialization.shared
        self._of_siblings = shared.passed.setdefault(backend, {}) if shared and trusts_cache else {}
        # The checks that needn't be repeated. For each program's fingerprint: its error, and its `CheckedRange.calls`.
        self.passed: dict[str, Any] = self._of_siblings or self._on_disk

    @functools.cached_property
    def _key(self) -> str | None:
        specialization, device = self._specialization, self._specialization.device
        if (key := specialization.cache_key) is None:
            return None
        # The error of int16 products depends on the weights' values, so another checkpoint's check proves nothing.
        may_be_coarse = not specialization.must_be_exact and self._backend == "fx"
        is_coarse = may_be_coarse and device.coarse_products(self._check.dtype)
        values = [weight.content_hash() for weight in specialization.weights.weights] if is_coarse else None
        offloaded = samples_of(self._check.call_inputs[specialization.argument_count :]) if is_coarse else None
        return digest(key, self._backend, device.numerics, device.precision, values, offloaded)

    @functools.cached_property
    def _on_disk(self) -> dict[str, Any]:
        cache = self._specialization.cache
        return (self._key and self._trusts_cache and cache.read_json("verdict", self._key, dict)) or {}

    def run(self, capture: Capture, inputs: Tensors, outputs: Tensors) -> None:
        """Check a program that gave these outputs for a call's inputs. Note the outcome in `capture`, or raise."""
        check, fingerprint = self._check, capture.program.fingerprint
        cached = self.passed.get(fingerprint) or self._on_disk.get(fingerprint)
        expected = None if cached else check.expected()
        if (expected is not None or capture.may_miss_writes) and check.inputs is not inputs:
            outputs = capture.run_and_wait(check.inputs)
        is_coarse = self._specialization.arithmetic is not None
        checked = CheckedRange(capture.weight_marks(inputs) if is_coarse else [])
        shared, code = self._specialization.shared, (self._backend, fingerprint)
        has_checked_sibling = shared is not None and code in shared.checked_once
        # A compiler that keeps copies of weights might give every block the first one's. So two blocks are checked.
        awaits_second_block = shared is not None and capture.may_miss_writes and not has_checked_sibling
        if cached:
            capture.check, (capture.error, checked.calls) = "cached", cached
        elif expected is not None:
            with graph_mode():
                if is_coarse and shared and has_checked_sibling:  # the graph is right; only the rounding is in doubt
                    error = check.compare(outputs, shared.checked_once[code])
                else:
                    error = check.judge(capture.run_and_wait, outputs, capture.result_spec)
            capture.check, capture.error, capture.float32_check_seconds = "passed", error, check.float32_seconds
            if is_coarse:
                checked.add(capture.arguments(check.inputs), outputs, check.headroom(error))
        is_proven = bool(cached) or (expected is not None and are_finite(expected))  # agreeing on NaN proves nothing
        if is_proven and not (cached or awaits_second_block):
            self.store(capture, checked, inputs)
        if is_proven and shared:
            shared.is_coarse = shared.is_coarse if shared.checked_once else is_coarse
            shared.checked_once.setdefault(code, capture.error or 0.0)
            if not is_coarse and (cached or not awaits_second_block):
                self._of_siblings[fingerprint] = [capture.error, []]
        capture.checked_range = checked if is_coarse and capture.check != "unchecked" else None
        if capture.may_miss_writes:
            _remember(capture, [tensor.clone() for tensor in check.inputs], outputs)

    def store(self, capture: Capture, checked: CheckedRange, inputs: Tensors) -> None:
        if background.is_background_thread():  # the caller may have changed the weights during the check
            poll_weights(capture.weights.weights)
        if self._key and (fingerprint := capture.program.fingerprint) and not capture.weights.have_changed:
            shapes = describe_shapes(inputs[: self._specialization.argument_count])
            label = f"{self._specialization.module.name} {shapes} on {capture.backend}"
            passed = self._on_disk | {fingerprint: [capture.error, checked.calls]}
            self._specialization.cache.write_json("verdict", self._key, passed, label)


def check_rounding_again(capture: Capture, inputs: Tensors, outputs: Tensors) -> Tensors:
    """For a call outside a program's CheckedRange. Return the program's outputs, or eager's if the two differ."""
    specialization = capture.specialization
    assert capture.checked_range and specialization.arithmetic
    check, arithmetic = Check(specialization, EagerRun(specialization, inputs)), specialization.arithmetic.name
    validation = Validation(specialization, capture.backend, check)
    has_new_weights = capture.checked_range.weight_marks != capture.weight_marks(inputs)
    try:
        if has_new_weights:
            validation.run(capture, inputs, outputs)
            has_new_weights = False
        with graph_mode():
            if capture.needs_new_check(inputs, outputs) and check.expected() is not None:
                capture.checked_range.add(capture.arguments(inputs), outputs, check.headroom(check.compare(outputs)))
                validation.store(capture, capture.checked_range, inputs)
        return outputs
    except MismatchError as error:
        capture.checked_range.failures += 1
        if has_new_weights or capture.checked_range.failures >= _MOST_FAILED_CALLS:
            capture.close()
            raise TooCoarseError(arithmetic, error) from error
        log.info("%s answers one call eagerly: with %s products, %s", specialization.module.name, arithmetic, error)
        return [tensor.clone() for tensor in check.expected() or ()]
    finally:
        specialization.release()


def refresh_and_check(capture: Capture) -> bool:
    """For a program that may miss writes. Return False if it may have missed new weights; raise if it surely did."""
    assert capture.last_checked is not None
    specialization, (inputs, before) = capture.specialization, capture.last_checked
    specialization.release()
    capture.refresh()
    check = Check(specialization, EagerRun(specialization, inputs), uses_check_inputs=False)
    after = capture.run_and_wait(inputs)
    with graph_mode():
        if (expected := check.expected()) is not None:
            try:
                check.compare(after)
            except MismatchError as error:
                raise MissedWriteError(f"after a change of weights, {error}") from error
        # After a small edit, the old weights would pass that comparison too. So a device graph must also equal its own
        # kernels launched one by one, and any other program's outputs must have changed.
        if (unrecorded := capture.program.run_unrecorded(inputs)) is not None:
            is_current = are_identical(after, unrecorded)
        else:
            is_current = expected is not None and (not are_identical(after, before) or are_identical(after, expected))
    specialization.release()
    _remember(capture, inputs, after)
    return is_current


def _remember(capture: Capture, inputs: Tensors, outputs: Tensors) -> None:
    capture.last_checked = inputs, [tensor.to("cpu", copy=True) for tensor in outputs]

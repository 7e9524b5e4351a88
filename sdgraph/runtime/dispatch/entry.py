"""One stage at one input signature: its place on the ladder, and its program."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sdgraph.host.disk_cache import digest
from sdgraph.reporting.report import StageRecord
from sdgraph.runtime.core import verify
from sdgraph.runtime.core.program import Backend, Program
from sdgraph.runtime.core.stage import Stage, Tensors
from sdgraph.runtime.graph import structure
from sdgraph.runtime.targets.backend_names import EAGER, HOST

from .check import Check
from .eager_call import EagerCall


@contextlib.contextmanager
def _graph_mode() -> Iterator[None]:
    # Inference tensors break lazy devices, and can't be refreshed outside inference mode.
    with torch.inference_mode(False), torch.no_grad():
        yield


def _host_copies(tensors: Tensors) -> list[Tensor]:
    return [tensor.to("cpu", copy=True) for tensor in tensors]


class Slot:
    def __init__(self, stage: Stage, rungs: list[str], record: StageRecord) -> None:
        self.stage, self.rungs, self.record = stage, rungs, record
        self.program: Program | None = None
        self.stale = False
        self._eager_works = False
        self._distrusts_verdict = False
        self._last_checked: tuple[Tensors, Tensors] | None = None  # inputs, and the program's answer

    @property
    def is_eager(self) -> bool:
        return self.rungs[0] in (EAGER, HOST)

    def replay(self, inputs: Tensors) -> Any:
        assert self.program is not None
        if self.stale:
            self._refresh()
        with _graph_mode():
            outputs = self.program(inputs)
        self.record.replays += 1
        return self._answer(outputs, inputs)

    def run_eagerly(self, inputs: Tensors) -> Any:
        stage, device = self.stage, self.stage.device
        if self.rungs[0] == HOST:
            with stage.source.on_host():
                result = self.returned_to(inputs, stage.call_plain([tensor.cpu() for tensor in inputs], on_host=True))
        else:
            result = stage.call_plain(inputs)
            # The first call waits, so that a lazy device's compile error is laid at the right door.
            (device.flush if self._eager_works else device.synchronize)()
            self._eager_works = True
        self.record.eager_calls += 1
        return result

    def returned_to(self, inputs: Tensors, result: Any) -> Any:
        """Move a result that was computed on the host to where the inputs came from."""
        if all(tensor.is_cpu for tensor in inputs):
            return result
        outputs: list[Tensor] = []
        outline = structure.flatten(result, outputs)
        return structure.rebuild(outline, map(self.stage.device.upload, outputs))

    def capture(self, backend: Backend, first: EagerCall, check: Check) -> Any:
        """Build a program on other values, check it, and return its answer."""
        stage, record, inputs = self.stage, self.record, first.inputs
        started = time.perf_counter()
        try:
            stage.device.synchronize()
            if stage.identity is None:
                first.expected()  # unknown code may be impure, which must show before any warm-up repeats it
            with _graph_mode():
                self.program = program = backend.build(stage, stage.perturbed(inputs))
                stage.device.synchronize()
                outputs = self._run(inputs)
            self._check(backend.name, check, inputs, outputs)
        finally:
            stage.lowered = None
            record.capture_seconds += time.perf_counter() - started
        self.stale = self._distrusts_verdict = False
        record.captures += 1
        record.graph, record.facts = stage.origin, dict(getattr(program, "facts", {}))
        return self._answer(outputs, inputs)

    def _check(self, backend: str, check: Check, inputs: Tensors, outputs: Tensors) -> None:
        stage, record = self.stage, self.record
        fingerprint = getattr(self.program, "fingerprint", None)
        key = stage.identity and fingerprint and digest(stage.identity, backend, fingerprint, stage.device.arithmetic)
        cached = stage.cache.read_json("verdict", key, float) if key and not self._distrusts_verdict else None
        expected = check.expected() if cached is None else None
        if (expected is not None or self._may_miss_writes) and check.inputs is not inputs:
            outputs = self._run(check.inputs)
        if cached is not None:
            record.check, record.error_against_eager = "cached", cached
        elif expected is None:
            record.check, record.error_against_eager = "unchecked", None
        else:
            with _graph_mode():
                error = check.judge(self._run, outputs)
            record.check, record.error_against_eager = "passed", error
            if key and verify.are_finite(expected):  # NaN proves nothing
                stage.cache.write_json("verdict", key, error, f"{record.stage} {record.shape} on {backend}")
        if self._may_miss_writes:
            self._last_checked = [tensor.clone() for tensor in check.inputs], _host_copies(outputs)

    @property
    def _may_miss_writes(self) -> bool:
        return self.stage.device.may_miss_writes or not getattr(self.program, "follows_weights", False)

    @property
    def needs_recheck(self) -> bool:
        return self.program is not None and self.stale and self._may_miss_writes

    def recheck(self) -> None:
        """Refresh the program, and drop it if it may have missed the new weights. Raise if it surely did."""
        assert self._last_checked is not None
        inputs, before = self._last_checked
        self._refresh()
        check = Check(self.stage, EagerCall(self.stage, inputs), probing=False)
        after = self._run(inputs)
        if (expected := check.expected()) is not None:
            try:
                check.compare(after)
            except verify.MismatchError as error:
                self._start_over()
                raise verify.MissedWriteError(f"after a change of weights, {error}") from error
        # A small edit hides in the rounding, so the program stays only on better evidence.
        if unrecorded := getattr(self.program, "run_unrecorded", None):
            with _graph_mode():
                is_current = verify.are_identical(after, unrecorded(inputs))
        else:
            has_moved = not verify.are_identical(after, before)
            is_current = expected is not None and (has_moved or verify.are_identical(after, expected))
        if is_current:
            self._last_checked = inputs, _host_copies(after)
        else:
            self._start_over()

    def _start_over(self) -> None:
        self.close()
        self.stage.source.derived.clear()
        self._distrusts_verdict = True
        self.record.rebuilds += 1

    def _refresh(self) -> None:
        assert self.program is not None
        with _graph_mode():
            self.program.refresh()
        self.stale = False

    def _run(self, inputs: Tensors) -> Tensors:
        assert self.program is not None
        with _graph_mode():
            outputs = self.program(inputs)
            self.stage.device.synchronize()
        return outputs

    def _answer(self, outputs: Tensors, inputs: Tensors) -> Any:
        if self.stage.device.weights_on_host and all(tensor.is_cpu for tensor in inputs):
            outputs = [tensor.cpu() for tensor in outputs]
        return self.stage.unflatten(outputs)

    def close(self) -> None:
        program, self.program = self.program, None
        self._last_checked = None
        if program is not None:
            with contextlib.suppress(Exception):  # a broken device must not hide the error that broke it
                program.close()

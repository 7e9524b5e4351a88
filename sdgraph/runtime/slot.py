"""One stage at one input signature: its place on the ladder, and its program."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..diagnosis.matcher import is_out_of_memory
from . import structure, verify
from .backends.base import Backend, Program
from .backends.registry import EAGER, HOST
from .disk_cache import digest
from .report import StageRecord
from .stage import Stage, Tensors


@contextlib.contextmanager
def _graph_mode() -> Iterator[None]:
    # Inference tensors break lazy devices, and can't be refreshed outside inference mode.
    with torch.inference_mode(False), torch.no_grad():
        yield


class FirstCall:
    """The eager answer to a slot's first call, computed at most once however many rungs are tried."""

    def __init__(self, stage: Stage, inputs: Tensors) -> None:
        self._stage, self.inputs = stage, inputs
        self.results: list[Any] = []  # empty until eager has answered
        self.failure: Exception | None = None

    def expected(self) -> list[Tensor] | None:
        """Return None if there is no memory to run eagerly."""
        if self.failure is not None and is_out_of_memory(self.failure):
            return None
        if not self.results:
            try:
                self._run()
            except Exception as error:
                if self.results:
                    raise
                self.failure = error
                if not is_out_of_memory(error):
                    raise
                error.__traceback__ = None  # its frames hold the tensors that did fit
                return None
        outputs: list[Tensor] = []
        self._stage.result = structure.flatten(self.results[0], outputs)
        return outputs

    def _run(self) -> None:
        stage, watch = self._stage, self._stage.source.watch
        on_host = stage.device.traces_on_host
        inputs = [tensor.cpu() for tensor in self.inputs] if on_host else self.inputs
        before, random_state = [tensor.clone() for tensor in inputs], stage.device.random_state()
        with stage.source.on_host() if on_host else contextlib.nullcontext():
            result = stage.call_plain(inputs)
        stage.device.synchronize()
        self.results.append(result)
        same = all(torch.allclose(a.cpu(), b.cpu(), 0, 0, equal_nan=True) for a, b in zip(before, inputs, strict=True))
        if not same or watch.weights_were_written():
            raise verify.ImpureStageError("the stage changes its inputs or buffers in place")
        if not torch.equal(random_state, stage.device.random_state()):
            raise verify.ImpureStageError("the stage draws random numbers")


class Slot:
    def __init__(self, stage: Stage, rungs: list[str], record: StageRecord) -> None:
        self.stage, self.rungs, self.record = stage, rungs, record
        self.program: Program | None = None
        self.stale = False
        self._eager_works = False

    @property
    def is_eager(self) -> bool:
        return self.rungs[0] in (EAGER, HOST)

    def replay(self, inputs: Tensors) -> Any:
        assert self.program is not None
        with _graph_mode():
            if self.stale:
                self.program.refresh()
                self.stale = False
            outputs = self.program(inputs)
        self.record.replays += 1
        return self._answer(outputs, inputs)

    def run_eagerly(self, inputs: Tensors) -> Any:
        stage, device = self.stage, self.stage.device
        if self.rungs[0] == HOST:
            with stage.source.on_host():
                result = self.returned_to(inputs, stage.call_plain([tensor.cpu() for tensor in inputs]))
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

    def capture(self, backend: Backend, first: FirstCall, dtypes: set[torch.dtype]) -> Any:
        """Build a program on other values, check it on the real ones, and return its answer."""
        stage, record, inputs = self.stage, self.record, first.inputs
        started = time.perf_counter()
        try:
            stage.device.synchronize()
            if stage.identity is None:
                first.expected()  # unknown code may be impure, which must show before any warm-up repeats it
            with _graph_mode():
                # On a lazy device the perturbation would join the stage's graph, and be compiled with it.
                example = [tensor.cpu() for tensor in inputs] if stage.device.traces_on_host else inputs
                self.program = program = backend.build(stage, verify.perturbed(example))
                stage.device.synchronize()
                outputs = program(inputs)
                stage.device.synchronize()
            self._check(backend.name, outputs, first, dtypes)
        finally:
            record.capture_seconds += time.perf_counter() - started
        self.stale = False
        record.captures += 1
        record.graph, record.facts = stage.origin, dict(getattr(program, "facts", {}))
        return self._answer(outputs, inputs)

    def _check(self, backend: str, outputs: Tensors, first: FirstCall, dtypes: set[torch.dtype]) -> None:
        stage, record = self.stage, self.record
        fingerprint = getattr(self.program, "fingerprint", None)
        key = digest(stage.identity, backend, fingerprint) if stage.identity and fingerprint else None
        if key and (error := stage.cache.read_json("verdict", key, float)) is not None:
            record.check, record.error_against_eager = "cached", error
        elif (expected := first.expected()) is None:
            record.check, record.error_against_eager = "unchecked", None
        else:
            if not stage.device.traces_on_host and [t.device for t in outputs] != [t.device for t in expected]:
                raise verify.MismatchError("the outputs are not on the devices where eager leaves them")
            error = verify.compare(outputs, expected, verify.tolerance(dtypes, stage.device.float32_tolerance))
            record.check, record.error_against_eager = "passed", error
            if key and all(bool(tensor.cpu().isfinite().all()) for tensor in expected):  # NaN proves nothing
                stage.cache.write_json("verdict", key, error, f"{record.stage} {record.shape} on {backend}")

    def _answer(self, outputs: Tensors, inputs: Tensors) -> Any:
        if self.stage.device.traces_on_host and all(tensor.is_cpu for tensor in inputs):
            outputs = [tensor.cpu() for tensor in outputs]
        return self.stage.unflatten(outputs)

    def close(self) -> None:
        program, self.program = self.program, None
        if program is not None:
            with contextlib.suppress(Exception):  # a broken device must not hide the error that broke it
                program.close()

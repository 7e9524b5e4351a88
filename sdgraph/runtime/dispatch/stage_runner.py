"""One wrapped module's calls, top to bottom: follow changes, key, then replay, or capture and check, or run eagerly."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from sdgraph.host.disk_cache import DiskCache
from sdgraph.reporting.report import StageRecord
from sdgraph.runtime.core.source import Source
from sdgraph.runtime.core.stage import Stage, describe_shapes, inside_stage, running_inline
from sdgraph.runtime.core.verify import MissedWriteError
from sdgraph.runtime.graph import structure
from sdgraph.runtime.graph.structure import Tensors
from sdgraph.runtime.rungs import EAGER, HOST
from sdgraph.runtime.weights.watch import Change

from .cache import ProgramCache
from .check import Check
from .eager_call import EagerCall
from .entry import Entry, graph_mode
from .ladder import Ladder
from .verdict import Verdict, recheck

log = logging.getLogger("sdgraph")

_CAPTURES_BEFORE_ADVICE = 16


class StageRunner:
    def __init__(
        self, source: Source, rungs: Callable[[], list[str]], programs: ProgramCache, ladder: Ladder, disk: DiskCache
    ) -> None:
        self.source = source
        self._rungs, self._programs, self._ladder, self._disk = rungs, programs, ladder, disk
        self._steady = False
        self._captures_in_a_row = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        source = self.source
        if inside_stage():
            return source.target(*args, **kwargs)
        with source.device.lock:
            if not self._steady:
                self.follow_changes()
            inputs: list[Tensor] = []
            try:
                outline = structure.flatten((args, kwargs), inputs)
            except structure.OpaqueValueError as error:
                return self._bypass("opaque arguments", args, kwargs, error)
            if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*inputs, *source.weights)):
                return self._bypass("with gradients", args, kwargs)
            signature = (outline, tuple(map(_layout, inputs)), _settings(source.device.home.type))
            entry = self._programs.get((source.serial, signature)) or self._new_entry(signature, args, inputs)
            captures = entry.program is None and not entry.is_eager
            replays = entry.record.replays
            try:
                return self._answer(entry, inputs)
            finally:
                self._count_capture(captures)
                if entry.record.replays == replays and not self._steady:
                    self._absorb_own_changes()

    def _new_entry(self, signature: tuple[Any, ...], args: tuple[Any, ...], inputs: Tensors) -> Entry:
        source, rungs = self.source, self._rungs()
        held: list[Tensor] = []
        structure.flatten(args[: source.held], held)
        record = StageRecord(source.name, describe_shapes(inputs), source.device.name, rungs[0])
        record, rungs = self._programs.remember((source.serial, signature), record, rungs)
        entry = Entry(Stage(source, signature[0], len(held), repr(signature), self._disk), rungs, record)
        self._programs.add((source.serial, signature), entry)
        return entry

    def _answer(self, entry: Entry, inputs: Tensors) -> Any:
        """Each failure moves the entry one rung down, until a rung answers or none is left."""
        call = EagerCall(entry.stage, inputs)
        check = Check(entry.stage, call)
        while True:
            phase = "capture" if entry.program is None and not entry.is_eager else "replay"
            try:
                if entry.is_eager:
                    return self._run_eagerly(entry, call)
                if entry.program is None:
                    return self._capture(entry, call, check)
                if not (entry.stale and entry.may_miss_writes):
                    return self._replay(entry, inputs)
                with self._ladder.capturing(entry):
                    recheck(entry)
            except MissedWriteError as error:
                self._ladder.note_missed_write(entry, error)
            except Exception as error:
                self._ladder.step_down(entry, call, error, phase)

    def _capture(self, entry: Entry, call: EagerCall, check: Check) -> Any:
        """Build a program on other values, check it, and return its answer."""
        stage, record = entry.stage, entry.record
        backend = self._ladder.backend(entry)
        with self._ladder.capturing(entry):
            started = time.perf_counter()
            try:
                stage.device.synchronize()
                if stage.identity is None:
                    call.expected()  # unknown code may be impure, which must show before any warm-up repeats it
                verdict = Verdict(entry, backend.name, check)
                verdict.prepare()
                with graph_mode():
                    entry.program = backend.build(stage, stage.perturbed(call.inputs))
                stage.device.synchronize()
                outputs = entry.run_and_wait(call.inputs)
                verdict.reach(call.inputs, outputs)
            finally:
                stage.lowered = None
                record.capture_seconds += time.perf_counter() - started
        entry.stale = False
        record.captures += 1
        record.graph, record.facts = stage.origin, dict(getattr(entry.program, "facts", {}))
        log.debug("%s [%s] is ready after %.1f s", record.stage, record.shape, record.capture_seconds)
        return _result(stage, outputs, call.inputs)

    def _replay(self, entry: Entry, inputs: Tensors) -> Any:
        if entry.stale:
            entry.refresh()
        outputs = entry.run(inputs)
        entry.record.replays += 1
        return _result(entry.stage, outputs, inputs)

    def _run_eagerly(self, entry: Entry, call: EagerCall) -> Any:
        stage, device = entry.stage, entry.stage.device
        if call.results:  # a check ran it already, and running it again would repeat its side effects
            result, on_host = call.results[0], device.weights_on_host
        elif on_host := entry.rungs[0] == HOST:
            with stage.source.on_host():
                result = stage.call_plain([tensor.cpu() for tensor in call.inputs], on_host=True)
        else:
            result = stage.call_plain(call.inputs)
            # The first call waits, so that a lazy device's compile error is laid at the right door.
            (device.flush if entry.eager_works else device.synchronize)()
            entry.eager_works = True
        entry.record.eager_calls += 1
        if not on_host or all(tensor.is_cpu for tensor in call.inputs):
            return result
        outputs: list[Tensor] = []
        outline = structure.flatten(result, outputs)
        return structure.rebuild(outline, map(device.upload, outputs))

    def _bypass(self, why: str, args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception | None = None) -> Any:
        """Answer a call that has no key."""
        source, rungs = self.source, self._rungs()
        fresh = StageRecord(source.name, why, source.device.name, EAGER)
        record, _ = self._programs.remember((source.serial, why), fresh, [EAGER])
        if not record.eager_calls and rungs[0] not in (EAGER, HOST):
            if error:
                self._ladder.note_uncapturable(source.name, rungs, error)
            else:
                log.warning("%s needs gradients and so runs eagerly; call it under torch.no_grad()", source.name)
        record.eager_calls += 1
        try:
            with running_inline(), source.device.own_kernels():
                return source.target(*args, **kwargs)
        finally:
            self._absorb_own_changes()

    def follow_changes(self) -> None:
        change = self.source.watch.poll()
        if change is Change.STRUCTURE:
            self.drop_programs()
        elif change is Change.VALUES:
            self._programs.mark_stale(self.source)

    @contextmanager
    def unchanging(self) -> Iterator[None]:
        """Look for changed weights once, not on every call of a loop."""
        with self.source.device.lock:
            self.follow_changes()
            self._steady = True
            try:
                yield
            finally:
                self._steady = False
                self._absorb_own_changes()

    def drop_programs(self) -> None:
        self._programs.drop(self.source)
        self.source.packed.clear()
        self.source.forget_values()

    def _absorb_own_changes(self) -> None:
        """The target's Python code has just run. What it did to its own counters and caches is no news."""
        source = self.source
        weights = source.weights
        if source.watch.weights_were_written():
            self._programs.mark_stale(source)
        source.watch.poll()
        if len(weights) > len(source.weights) or any(a is not b for a, b in zip(weights, source.weights, strict=False)):
            self.drop_programs()  # graphs refer to weights by position

    def _count_capture(self, captured: bool) -> None:
        self._captures_in_a_row = self._captures_in_a_row + 1 if captured else 0
        if self._captures_in_a_row == _CAPTURES_BEFORE_ADVICE:
            log.warning(
                "%s was captured on %d calls in a row. Pass numbers that change as tensors, and keep shapes fixed.",
                self.source.name,
                _CAPTURES_BEFORE_ADVICE,
            )


def _result(stage: Stage, outputs: Tensors, inputs: Tensors) -> Any:
    if stage.device.weights_on_host and all(tensor.is_cpu for tensor in inputs):
        outputs = [tensor.cpu() for tensor in outputs]
    return stage.unflatten(outputs)


def _layout(tensor: Tensor) -> Hashable:
    return (tuple(tensor.shape), tensor.dtype, tensor.device, None if tensor.is_contiguous() else tensor.stride())


def _settings(device_type: str) -> Hashable:
    """Global settings that change what a recorded operator does."""
    autocast = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)
    try:
        precision: Hashable = (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32)
    except RuntimeError:  # the newer per-backend settings are in use, and forbid reading these
        precision = (torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.fp32_precision)
    return (autocast, precision, torch.get_default_dtype())

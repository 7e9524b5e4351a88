"""The callable that `GraphRunner.wrap` returns."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from sdgraph.host.disk_cache import DiskCache
from sdgraph.reporting.report import StageRecord
from sdgraph.runtime.core.source import Source
from sdgraph.runtime.core.stage import Stage, describe_shapes, inside_stage, running_inline
from sdgraph.runtime.graph import structure
from sdgraph.runtime.targets.backend_names import EAGER, HOST
from sdgraph.runtime.weights.watch import Change

from .cache import Slots
from .entry import Slot
from .ladder import Ladder

log = logging.getLogger("sdgraph")

_CAPTURES_BEFORE_ADVICE = 16


class Wrapped:
    def __init__(
        self, source: Source, rungs: Callable[[], list[str]], slots: Slots, ladder: Ladder, cache: DiskCache
    ) -> None:
        self._source, self._rungs, self._slots, self._ladder, self._cache = source, rungs, slots, ladder, cache
        self._steady = False
        self._captures_in_a_row = 0

    @property
    def sdgraph_target(self) -> Callable[..., Any]:
        return self._source.target

    def __getattr__(self, name: str) -> Any:
        """Pipelines read `config`, `dtype` and the like off their modules."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._source.target, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        source = self._source
        if inside_stage():
            return source.target(*args, **kwargs)
        with source.device.lock:
            if not self._steady:
                self._follow_changes()
            inputs: list[Tensor] = []
            try:
                outline = structure.flatten((args, kwargs), inputs)
            except structure.OpaqueValueError as error:
                return self._bypass("opaque arguments", args, kwargs, error)
            if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*inputs, *source.weights)):
                return self._bypass("with gradients", args, kwargs)
            signature = (outline, tuple(map(_layout, inputs)), _settings(source.device.home.type))
            slot = self._slots.get((source.serial, signature)) or self._new_slot(signature, args, inputs)
            replaying, replays = slot.program is not None, slot.record.replays
            try:
                return self._ladder.run(slot, inputs)
            finally:
                self._count_capture(not (replaying or slot.is_eager))
                if slot.record.replays == replays and not self._steady:
                    self._absorb_own_changes()

    @contextmanager
    def _unchanging(self) -> Iterator[None]:
        """Look for changed weights once, not on every call of a loop."""
        with self._source.device.lock:
            self._follow_changes()
            self._steady = True
            try:
                yield
            finally:
                self._steady = False
                self._absorb_own_changes()

    def _drop_programs(self) -> None:
        self._slots.drop(self._source)
        self._source.derived.clear()
        self._source.forget_values()

    def _follow_changes(self) -> None:
        change = self._source.watch.poll()
        if change is Change.STRUCTURE:
            self._drop_programs()
        elif change is Change.VALUES:
            self._slots.mark_stale(self._source)

    def _absorb_own_changes(self) -> None:
        """The target's Python code has just run. What it did to its own counters and caches is no news."""
        source = self._source
        weights = source.weights
        if source.watch.weights_were_written():
            self._slots.mark_stale(source)
        source.watch.poll()
        if len(weights) > len(source.weights) or any(a is not b for a, b in zip(weights, source.weights, strict=False)):
            self._drop_programs()  # graphs refer to weights by position

    def _new_slot(self, signature: tuple[Any, ...], args: tuple[Any, ...], inputs: list[Tensor]) -> Slot:
        source, rungs = self._source, self._rungs()
        held: list[Tensor] = []
        structure.flatten(args[: source.held], held)
        record = StageRecord(source.name, describe_shapes(inputs), source.device.name, rungs[0])
        record, rungs = self._slots.remember((source.serial, signature), record, rungs)
        slot = Slot(Stage(source, signature[0], len(held), repr(signature), self._cache), rungs, record)
        self._slots.add((source.serial, signature), slot)
        return slot

    def _bypass(self, why: str, args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception | None = None) -> Any:
        source, rungs = self._source, self._rungs()
        fresh = StageRecord(source.name, why, source.device.name, EAGER)
        record, _ = self._slots.remember((source.serial, why), fresh, [EAGER])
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

    def _count_capture(self, captured: bool) -> None:
        self._captures_in_a_row = self._captures_in_a_row + 1 if captured else 0
        if self._captures_in_a_row == _CAPTURES_BEFORE_ADVICE:
            log.warning(
                "%s was captured on %d calls in a row. Pass numbers that change as tensors, and keep shapes fixed.",
                self._source.name,
                _CAPTURES_BEFORE_ADVICE,
            )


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

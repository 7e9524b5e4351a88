"""The programs that are in memory: one cache entry for each signature of a module, and a runner-wide LRU limit."""

import contextlib
import enum
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from sdgraph.reporting.faults import BisectionResult
from sdgraph.reporting.report import StageRecord

from . import background
from .checked_range import CheckedRange, samples_of
from .guards.snapshot import Difference
from .module import WrappedModule
from .policy import EAGER, HOST, Backoff, CaptureStats, RecaptureThrottle
from .program import Program, graph_mode
from .siblings import SharedBuild
from .signature import Call, Tensors, TreeSpec, describe_shapes, leaves, restore_outcome
from .specialization import EarlierTrace, Specialization
from .trace.tracing import Trace

_MOST_ENTRIES = 1000
_MOST_MOVES = 3
_BLOCK_SIGNATURES_PER_GRAPH = 4  # a stage that runs by block has several kinds of block
# These apply under a memory limit. A program's graphs take about 16 kB of Python objects for each operator.
_MOST_OPERATORS = 4000
_PROGRAMS_OF_A_REQUEST = 5  # this many are kept in any case, since one picture may need them all


class Capture:
    """A program, the specialization that it was built from, and the outcome of its check against eager."""

    def __init__(self, specialization: Specialization, backend: str, program: Program) -> None:
        self.specialization, self.backend, self.weights = specialization, backend, specialization.weights
        self.program, self.is_closed, self.shared = program, False, specialization.shared
        self.has_replayed, self.captured_share = False, program.captured_share
        self.is_rebound = False  # its graph is that of the entry's previous program, bound to other weights
        self.stats = self.shared.stats if self.shared else CaptureStats()
        self.build_seconds, self.multiplications = 0.0, 0  # the second is counted only for a block
        may_miss_writes = specialization.device.placement.may_miss_writes or not program.follows_weights
        self.may_miss_writes = may_miss_writes and bool(self.weights.weights)
        self.result_spec: TreeSpec = ()
        self.arithmetic, self.check = "", "unchecked"  # as the report gives them
        self.error: float | None = None
        self.float32_check_seconds = 0.0
        self.checked_range: CheckedRange | None = None  # only with int16 products
        self.last_checked: tuple[Tensors, Tensors] | None = None  # inputs and outputs, only if it may miss writes

    def run(self, inputs: Tensors) -> Tensors:
        if not (torch.is_grad_enabled() or torch.is_inference_mode_enabled() or torch._C._is_any_autocast_enabled()):
            return self.program(inputs)
        with graph_mode():
            return self.program(inputs)

    def run_and_wait(self, inputs: Tensors) -> Tensors:
        device = self.specialization.device
        # A card's graphs share their working memory, so a capture thread must not run one beside a caller's.
        with device.lock if background.is_background_thread() and not device.is_host else contextlib.nullcontext():
            outputs = self.run(inputs)
        device.synchronize()
        return outputs

    def needs_new_check(self, inputs: Tensors, outputs: Tensors) -> bool:
        if self.checked_range is None:
            return False
        if self.checked_range.weight_marks != self.weight_marks(inputs):
            return True
        # The sampler step has check inputs of its own. A sampler gives it only latents with the noise that it expects.
        has_check_inputs = self.weights.module.options.check_inputs is not None
        return not has_check_inputs and not self.checked_range.covers(self.arguments(inputs), outputs)

    def arguments(self, inputs: Tensors) -> Tensors:
        """The inputs without the offloaded weights."""
        return inputs[: self.specialization.argument_count]

    def weight_marks(self, inputs: Tensors) -> list[int]:
        """Numbers that change with the weights' values."""
        return [*self.weights.seen_versions, *samples_of(inputs[self.specialization.argument_count :])]

    def finish_call(self, call: Call, outputs: Tensors) -> Any:
        """Return the call's result, and repeat the module's writes to its arguments and to its float attributes."""
        module = self.specialization.module
        if module.device.placement.weights_on_host and all(tensor.is_cpu for tensor in call.inputs):
            outputs = [tensor.cpu() for tensor in outputs]
        if call.written:  # the last outputs are the new values of these arguments
            outputs, values = outputs[: -len(call.written)], outputs[-len(call.written) :]
            for index, value in zip(call.written, values, strict=True):
                call.inputs[index].copy_(value)
        if self.specialization.output_aliases:
            outputs = self.specialization.with_output_aliases(call.inputs, outputs)
        result = restore_outcome(self.result_spec, iter(outputs), call)
        for index, value in self.specialization.scalars.writes:
            module.changes.snapshot.scalar_slots[index].set(value)
        return result

    def refresh(self) -> None:
        versions = self.weights.versions()
        with graph_mode():
            self.program.refresh()
        self.weights.seen_versions = versions

    def close(self) -> None:
        self.is_closed, self.last_checked = True, None
        program, self.program = self.program, Program()
        with contextlib.suppress(Exception):  # a broken device must not hide the error that broke it
            program.close()


class Split(NamedTuple):
    """Why a cache entry's calls are split into blocks, and not captured as one graph."""

    reason: str
    # Says whether the reason still holds. It is None after a failed capture, which `Backoff` allows to be tried again.
    holds: Callable[[], bool] | None = None


class State(enum.Enum):
    """Where a cache entry stands for a call that none of its programs can answer."""

    CAPTURABLE = enum.auto()
    BUILDING = enum.auto()  # a background thread is building its program, or has built one that isn't in use yet
    BY_BLOCK = enum.auto()  # no graph of the whole module is to be tried
    EAGER_ONLY = enum.auto()  # every faster backend has failed


@dataclass(eq=False)
class GraphEntry:
    """The cache record for one signature of one module."""

    record: StageRecord  # its entry in the report
    backends: list[str]  # the backend in use, then those that are left to fall back to
    logged: set[str]  # the messages that were logged for this module; all of its entries share the set
    throttle: RecaptureThrottle  # shared by the module's entries, or by those of sibling blocks
    captures: list[Capture] = field(default_factory=list)  # several only if a float's value changes the graph
    thread: background.CaptureThread | None = None
    backoff: Backoff = field(default_factory=Backoff)
    # The backends from before a failed trace or check. They are restored when the module's structure changes.
    backends_before_failure: list[str] | None = None
    split: Split | None = None
    counts_work: bool = True  # the next call by block should measure `captured_share`
    shared: SharedBuild | None = None  # for a block
    earlier_trace: EarlierTrace | None = None  # for a stage whose program was closed to free or to replace its weights
    last_trace: weakref.ref[Trace] | None = None  # of the latest program
    changed: str | None = None  # names what made another capture necessary
    bisection: BisectionResult | None = None  # what was found out about the latest failed build, for its fallback
    must_be_exact: bool = False  # int16 products have failed the check
    trusts_cached_check: bool = True
    has_run_eagerly: bool = False
    eager_seconds: float = 0.0  # since the last capture

    @property
    def state(self) -> State:
        if self.backends[0] in (EAGER, HOST):
            return State.EAGER_ONLY
        if self.split and self.split.holds:
            return State.BY_BLOCK
        if self.shared and self.shared.is_being_built:
            return State.BUILDING
        return State.BUILDING if self.thread and not self.thread.has_failed else State.CAPTURABLE

    @property
    def eager_backends(self) -> list[str]:
        return [backend for backend in self.backends if backend in (EAGER, HOST)]

    def capture_for(self, call: Call) -> Capture | None:
        """Find the program that is valid for the call's floats, and give it their values."""
        for capture in self.captures:
            if not capture.is_closed and capture.specialization.scalars.bind(call.scalars):
                return capture
        self.captures = [capture for capture in self.captures if not capture.is_closed]
        return None

    def add(self, capture: Capture) -> None:
        for old in self.captures:
            if old.specialization.scalars.symbolic < capture.specialization.scalars.symbolic:
                old.close()  # the new program takes more floats as inputs, and so replaces this one
        self.captures = [*(old for old in self.captures if not old.is_closed), capture]
        self.record.backend, self.record.eager_because = self.backends[0], None
        self.record.captured_share = capture.captured_share
        self.split = self.record.by_block_because = None
        self.trusts_cached_check, self.eager_seconds = True, 0.0

    def note_capture(self, capture: Capture) -> None:
        record, traced = self.record, capture.specialization.traced
        capture.is_rebound = bool(traced and self.last_trace and self.last_trace() is traced)
        self.last_trace, self.earlier_trace = weakref.ref(traced) if traced else None, None
        record.captures += not capture.is_rebound
        record.rebinds += capture.is_rebound
        record.float32_check_seconds += capture.float32_check_seconds
        record.arithmetic, record.check, record.error_against_eager = capture.arithmetic, capture.check, capture.error
        record.graph, record.facts = capture.specialization.graph_origin, dict(capture.program.facts)

    def close(self) -> None:
        if self.thread:
            self.thread.is_abandoned, self.thread = True, None
        for capture in self.captures:
            capture.close()
        self.captures = []

    def is_first_mention(self, message: str) -> bool:
        """Whether a message is worth logging. Messages that differ only in their digits count as one."""
        message = "".join(letter for letter in message if not letter.isdigit())
        is_new = message not in self.logged
        self.logged.add(message)
        return is_new


class EntryTable:
    """One module's cache entries. It closes their programs when the module's structure changes."""

    def __init__(self, module: WrappedModule, records: deque[StageRecord], capture_mode: Callable[[], str]) -> None:
        self._module, self._records, self._capture_mode = module, records, capture_mode
        self.by_key: dict[Hashable, GraphEntry] = {}
        self._last_specs: dict[Hashable, TreeSpec] = {}  # by the tensors' layouts, to name the argument that differs
        self._logged: set[str] = module.options.registry.logged if module.options.registry else set()
        self._throttle = RecaptureThrottle()
        self._moves_in_a_row = 0  # how often the weights were replaced before their program had a replay
        # The references are weak: without a cycle, a module's weights are freed as soon as their last user is.
        module.changes.on_new_structure, module.changes.on_cast = (
            _weakly(self._on_new_structure),
            _weakly(self._on_cast),
        )

    def add_for(self, call: Call, backends: list[str]) -> GraphEntry:
        entry = self.add(call.key, describe_shapes(call.inputs[: call.argument_count]), backends)
        if (before := self._last_specs.get(call.layouts)) is not None:
            old, new = dict(leaves(before)), dict(leaves(call.spec))
            differing = (name for name in (*new, *old) if old.get(name) != new.get(name))
            entry.changed = next(differing, "autocast, TF32, or which arguments are the same object")
        self._last_specs[call.layouts] = call.spec
        return entry

    def add(self, key: Hashable, shape: str, backends: list[str]) -> GraphEntry:
        if len(self.by_key) >= _MOST_ENTRIES:
            self.by_key.pop(min(self.by_key, key=lambda old: bool(self.by_key[old].captures))).close()
            self._last_specs.clear()
        module, is_block = self._module, self._module.options.registry is not None
        record = StageRecord(
            module.name,
            f"{type(module.owner).__name__} {shape}" if is_block else shape,
            module.device.name,
            backends[0],
        )
        if not is_block:  # the report lists a stage's blocks under that stage
            self._records.append(record)
        entry = self.by_key[key] = GraphEntry(record, backends, self._logged, self._throttle)
        return entry

    def drop_everything(self, changed: str | None) -> None:
        """Close the programs, and drop every reference to the module's tensors. `changed` names the cause, if any."""
        self._close_all(changed)
        self._module.forget()

    def keep_traces(self) -> None:
        """Call this before closing programs whose graphs are still right. A block's trace is in its `SharedBuild`."""
        for entry in self.by_key.values():
            if entry.captures and not entry.shared:
                entry.earlier_trace = entry.captures[-1].specialization.for_other_weights()

    def earlier_layouts(self, call: Call) -> list[Any]:
        """The layouts of the other calls that had this call's tree spec, and were captured or ran by block."""
        others = (key for key, entry in self.by_key.items() if key != call.key and (entry.captures or entry.split))
        return [key[0] for key in others if isinstance(key, tuple) and key[1:] == call.key[1:]]

    def _on_new_structure(self, difference: Difference) -> None:
        if captures := [capture for entry in self.by_key.values() for capture in entry.captures]:
            is_wasted = difference.is_weight and not any(capture.has_replayed for capture in captures)
            self._moves_in_a_row = self._moves_in_a_row + 1 if is_wasted else 0
            self._module.has_moved_weights |= self._moves_in_a_row >= _MOST_MOVES
        if difference.is_weight:
            self.keep_traces()
        self._close_all(difference.name)

    def _close_all(self, changed: str | None) -> None:
        for entry in self.by_key.values():
            if entry.captures or entry.thread:
                entry.changed = changed
            # A module that fills a cache on some calls and reads it on others would be captured again and again.
            if changed and (entry.backends_before_failure or (entry.captures and entry.backoff.attempts)):
                entry.backoff.note_failure(self._capture_mode())
                entry.record.eager_because = f"{changed} keeps changing"
            entry.backends, entry.backends_before_failure = entry.backends_before_failure or entry.backends, None
            entry.close()

    def _on_cast(self) -> None:
        """`module.to(...)` is running. If the module is being called too, its next call will notice the cast."""
        lock: Any = self._module.device.lock
        if not lock._is_owned():
            _if_free(lock, lambda: self.drop_everything("the weights' type or device"))


class ProgramCache:
    """Limits a runner's programs. It refers to them weakly, so a module that is deleted takes its programs along."""

    def __init__(self, limit: int) -> None:
        self.saves_memory = False  # set under a memory limit
        self._limit, self._lock = limit, threading.RLock()
        self._used: OrderedDict[weakref.ref[Capture], None] = OrderedDict()  # the least recently used comes first
        self._used_by_blocks: OrderedDict[weakref.ref[SharedBuild], None] = OrderedDict()

    def touch(self, capture: Capture) -> None:
        with self._lock:
            used: Any = self._used_by_blocks if capture.shared else self._used
            used[key := weakref.ref(capture.shared or capture)] = None
            used.move_to_end(key)

    def live(self) -> list[Capture]:
        with self._lock:
            captures = [capture for key in self._used if (capture := key()) and not capture.is_closed]
            self._used = OrderedDict.fromkeys(map(weakref.ref, captures))
            return captures

    def make_room(self, shared: SharedBuild | None = None) -> None:
        """Call this before a capture: freeing a device graph while another is being recorded breaks the recording."""
        if shared:
            self._make_room_for_block(shared)
            return
        for oldest in (captures := self.live()):
            kept = [capture for capture in captures if not capture.is_closed]
            operators = sum(capture.program.facts.get("operators", 0) for capture in kept) * self.saves_memory
            if len(kept) < self._limit and (len(kept) <= _PROGRAMS_OF_A_REQUEST or operators <= _MOST_OPERATORS):
                return
            _if_free(oldest.specialization.device.lock, oldest.close)

    def _make_room_for_block(self, shared: SharedBuild) -> None:
        others = [other for other in self.live_blocks() if other is not shared]
        for oldest in others[: max(0, len(others) + 1 - self._limit * _BLOCK_SIGNATURES_PER_GRAPH)]:
            for capture in list(oldest.captures):
                _if_free(capture.specialization.device.lock, capture.close)

    def live_blocks(self) -> list[SharedBuild]:
        with self._lock:
            builds = [shared for key in self._used_by_blocks if (shared := key())]
            builds = [shared for shared in builds if not all(capture.is_closed for capture in shared.captures)]
            self._used_by_blocks = OrderedDict.fromkeys(map(weakref.ref, builds))
            return builds

    def close_all(self) -> None:
        for capture in [*self.live(), *(capture for shared in self.live_blocks() for capture in shared.captures)]:
            _if_free(capture.specialization.device.lock, capture.close)


def _if_free(lock: threading.RLock, work: Callable[[], None]) -> None:
    """Do the work under a device's lock, unless another thread holds the lock and may be replaying a program."""
    if lock.acquire(blocking=False):
        try:
            work()
        finally:
            lock.release()


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    reference = weakref.WeakMethod(method)
    return lambda *arguments: (reference() or (lambda *_: None))(*arguments)

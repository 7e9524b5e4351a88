"""What a dispatcher does for a cache entry that has no program: plan, build now or in the background, and keep.

`CaptureAttempt` does the tracing and the check. This module keeps the entry, the report and the log up to date.
"""

import logging
import time
from collections.abc import Callable

from . import validate
from .arguments import OptionMask
from .bisection.recovery import Recovery
from .blocks.finding import BlockFinder
from .cache import Capture, EntryTable, GraphEntry, Split, State
from .capture import CaptureAttempt
from .engine import Engine
from .guards.unread import OptionReadError
from .module import WrappedModule
from .policy import CaptureConfig
from .signature import ArgumentWriteError, Call, OpaqueValueError, SideEffectError, Tensors, leaf_names
from .specialization import NotCachedError
from .trace.tracing import TraceError

log = logging.getLogger("sdgraph")

Built = tuple[Capture, Tensors]  # a new program, and its outputs for the call that built it

_CAPTURES_BEFORE_ADVICE = 16


class ProgramBuilder:
    """Each dispatcher has one."""

    def __init__(
        self, engine: Engine, module: WrappedModule, entries: EntryTable, blocks: BlockFinder, mask: OptionMask
    ) -> None:
        self._mask = mask
        self._engine, self.module, self._entries, self._blocks = engine, module, entries, blocks
        self.in_background: list[GraphEntry] = []  # the entries that have started a background capture
        self.captures_in_a_row = 0  # without a replay in between

    @property
    def config(self) -> CaptureConfig:
        return self._engine.block_config if self.module.block_class else self._engine.config

    def plan(self, entry: GraphEntry, call: Call) -> None:
        """For an entry without a program: see whether it should run by block, and what its sibling blocks know."""
        if entry.split and entry.split.holds and not entry.split.holds():
            entry.split = None
        if entry.split or entry.backoff.calls_left or (entry.state is not State.CAPTURABLE and not entry.shared):
            return
        entry.split = self._blocks.planned_split(call, self._entries.earlier_layouts(call))
        if self.module.block_class and not entry.split:
            self.module.changes.poll()
            call.scalars = (*self.module.changes.state.scalars, *call.non_tensors.floats)
            shared = entry.shared = self.module.shared_build(call)
            assert shared is not None
            entry.throttle = shared.siblings.throttle
            *faster, last = entry.backends
            entry.backends = [*(backend for backend in faster if backend not in shared.failed_backends), last]
            shared.note_cost(call.inputs[: call.argument_count], entry.backends[0])
            if shared.siblings.failure:
                self._give_up_for_now(entry, shared.siblings.failure, is_lasting=True)

    def build(self, entry: GraphEntry, call: Call, attempt: Callable[[], CaptureAttempt]) -> Built | None:
        """Build a program on the entry's backend. Return None if this call must be answered in another way."""
        entry.backoff.calls_left, throttle = 0, entry.throttle
        if throttle.is_frequent(id(entry.shared or entry)):
            throttle.refused.clear()
        try:
            if entry.thread and entry.thread.has_failed:
                thread, entry.thread = entry.thread, None
                if not thread.outcome.cancelled():
                    thread.outcome.result()  # raises the error of a background capture, which causes the fallback
            return self._build_on_backend(entry, call, attempt())
        except NotCachedError:
            entry.record.eager_because = 'capture is "never", and it is not in the cache'
            entry.backoff.note_failure(self.config.mode)
        except OptionReadError as read:
            assert call.masked is not None
            self._mask.learn(read.paths, call.masked)
            entry.record.eager_because = str(read)
        except (SideEffectError, OpaqueValueError, TraceError) as error:
            if self._learns_write(error):
                error.__traceback__ = None  # its frames hold the call's tensors, and refer to the error
                return None
            has_blocks = self._blocks.exist()
            if isinstance(error, TraceError) and not has_blocks:
                raise  # a backend that needs no trace may still do
            is_lasting = not (getattr(error, "may_settle", False) and entry.backoff.attempts < 2)
            if is_lasting and (self.module.block_class or not has_blocks):  # a stage loses little by running by block
                self._engine.fallbacks.note_uncapturable(entry, entry.backends[0], error, self.module.block_class)
            if is_lasting and entry.shared:
                entry.shared.siblings.failure = str(error)
            self._give_up_for_now(entry, str(error), is_lasting)
        return None

    def _learns_write(self, error: Exception) -> bool:
        """If a block has written to an argument, have its next program repeat that."""
        if not (isinstance(error, ArgumentWriteError) and self.module.block_class):
            return False
        if not self.module.device.placement.has_addresses or set(error.indices) <= self._mask.use.written:
            return False  # the argument shares its memory with another one, or there is no way to tell
        self._mask.use.add([], error.indices)
        return True

    def _give_up_for_now(self, entry: GraphEntry, reason: str, is_lasting: bool) -> None:
        """The entry runs by block or eagerly until its backoff ends. A lasting cause gets the longest backoff."""
        entry.record.eager_because, entry.split = reason, Split(reason) if is_lasting and self._blocks.exist() else None
        entry.backoff.note_failure(self.config.mode, is_lasting and bool(entry.split or entry.shared))

    def _build_on_backend(self, entry: GraphEntry, call: Call, attempt: CaptureAttempt) -> Built | None:
        backend = self._engine.backend(entry.backends[0], self.module.device)
        changed = self._changed_float(entry, call) or entry.changed
        attempt.specialization.offer(entry.earlier_trace)
        recovery = Recovery(self._engine, attempt, backend, entry)
        if self.config.mode == "background" and not (entry.shared and entry.shared.has_program):
            self.in_background.append(entry)
            if attempt.start_in_background(recovery.build, entry):
                self._log_recapture(entry, changed)
                return None
        if entry.thread:  # it was started before the capture mode changed
            entry.close()
        with self._engine.fallbacks.capturing(entry):
            started = time.perf_counter()
            try:
                attempt.observe_user_code()
                if any(attempt.extends(old) and entry.capture_for(call) for old in entry.captures):
                    return None  # an existing program now accepts this call's floats
                self._engine.programs.make_room(entry.shared)
                capture, outputs = recovery.build()
            finally:
                entry.record.capture_seconds += time.perf_counter() - started
        entry.note_capture(capture)
        self._log_recapture(entry, changed, is_quiet=capture.is_rebound or bool(call.masked or call.written))
        self._keep(entry, capture)
        return capture, outputs

    def recheck(self, entry: GraphEntry, capture: Capture) -> None:
        """Keep the program if it has followed the new weights. Otherwise close it, so that it is built again."""
        try:
            with self._engine.fallbacks.capturing(entry):
                if validate.refresh_and_check(capture):
                    return
            missed = None
        except validate.MissedWriteError as error:
            missed = error
        capture.close()
        self.module.store.forget_constants(capture.weights.weights)
        entry.trusts_cached_check, entry.last_trace = False, None
        entry.record.rebuilds += 1
        if missed:
            self._engine.fallbacks.note_missed_write(entry, missed)

    def collect_background_captures(self) -> None:
        """A thread that failed stays with its entry, and the entry's next call raises its error."""
        for entry in [entry for entry in self.in_background if not entry.thread or entry.thread.outcome.done()]:
            if entry.thread and not entry.thread.has_failed:
                capture, entry.thread = entry.thread.outcome.result(), None
                self._engine.programs.make_room(entry.shared)
                self._keep(entry, capture)
            self.in_background.remove(entry)

    def _keep(self, entry: GraphEntry, capture: Capture) -> None:
        name, shape = self.module.name, entry.record.shape
        entry.add(capture)
        self._engine.programs.touch(capture)
        if capture.shared:
            capture.shared.captures.add(capture)
        if capture.stats not in entry.throttle.captures:
            entry.throttle.captures.append(capture.stats)
        log.debug("%s [%s] is ready after %.1f s", name, shape, capture.build_seconds)
        if capture.check == "unchecked":
            log.warning("%s [%s] is unchecked: there is no memory to run it eagerly", name, shape)
        self.captures_in_a_row += 1
        if self.captures_in_a_row == _CAPTURES_BEFORE_ADVICE and not self.module.block_class:
            advice = "Pass numbers that change as tensors, and keep shapes fixed."
            log.warning("%s was captured on %d calls in a row. %s", name, _CAPTURES_BEFORE_ADVICE, advice)

    def _changed_float(self, entry: GraphEntry, call: Call) -> str | None:
        """Name a float that the entry's latest program is not valid for."""
        index = entry.captures[-1].specialization.scalars.invalid_scalar(call.scalars) if entry.captures else None
        snapshot = self.module.changes.snapshot
        if index is not None and index >= len(snapshot.scalar_rows):
            return leaf_names(call.spec, "number")[index - len(snapshot.scalar_rows)]
        return None if index is None else snapshot.name(snapshot.scalar_rows[index])

    def _log_recapture(self, entry: GraphEntry, changed: str | None, is_quiet: bool = False) -> None:
        if changed:
            entry.record.recaptured_because, entry.changed = f"{changed} changed", None
            if not is_quiet and entry.is_first_mention(changed):
                log.warning("%s needs another capture, because %s changed", self.module.name, changed)

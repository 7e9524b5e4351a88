"""One wrapped module's calls, top to bottom: key, follow changes, then replay, or capture and check, or run eagerly."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from sdgraph.diagnosis.matcher import is_out_of_memory
from sdgraph.host.disk_cache import DiskCache
from sdgraph.reporting.events import BuildingAside
from sdgraph.runtime.core import aside
from sdgraph.runtime.core.call import Call, inside_stage, running_inline
from sdgraph.runtime.core.source import Source
from sdgraph.runtime.core.stage import NotCachedError
from sdgraph.runtime.core.verify import MissedWriteError
from sdgraph.runtime.graph.edits import SideEffectError
from sdgraph.runtime.graph.structure import OpaqueValueError, Tensors
from sdgraph.runtime.rungs import EAGER, HOST

from .attempt import Attempt
from .background import Background
from .cache import ProgramCache
from .capture import Capture
from .entries import Entries, changed_number
from .entry import Entry
from .ladder import Ladder
from .patience import Economy, Pause, Policy
from .verdict import check_rounding, needs_rounding_check, recheck

log = logging.getLogger("sdgraph")

_CAPTURES_BEFORE_ADVICE = 16
_CHURNING = "its shapes or settings change too often for captures to pay"


class _NotNowError(Exception):
    """The call is to be answered eagerly, and that is no fallback."""


class StageRunner:
    def __init__(
        self,
        source: Source,
        rungs: Callable[[], list[str]],
        programs: ProgramCache,
        ladder: Ladder,
        disk: DiskCache,
        policy: Policy,
    ) -> None:
        self.source, self._entries = source, Entries(source, rungs, programs, policy)
        self._programs, self._ladder, self._disk, self._policy = programs, ladder, disk, policy
        self._background, self._economy = Background(), Economy()
        self._is_always_eager = rungs()[0] == EAGER
        self._steady = False
        self._captures_in_a_row = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        source = self.source
        if inside_stage():
            return source.target(*args, **kwargs)
        source.device.follow_fork()
        with source.device.lock:
            aside.serve_turns(source.device.kind)
            source.device.wait_for_last_call()
            if self._policy.may_switch(source.name):
                for entry, capture in self._background.finished():
                    self._programs.make_room()
                    self._keep(entry, capture)
            try:
                call = Call(source, args, kwargs)
            except OpaqueValueError as error:
                return self._bypass("opaque arguments", args, kwargs, error)
            if torch.is_grad_enabled() and self._needs_gradients(call):
                return self._bypass("with gradients", args, kwargs)
            entry = self._entries.of(call)
            if not self._steady and (entry.captures or entry.job or entry.former_rungs or entry.eager_rungs == [HOST]):
                source.watch.poll()
            return self._answer(entry, call)

    def _answer(self, entry: Entry, call: Call) -> Any:
        """Each failure moves the entry one rung down, until a rung answers or none is left."""
        attempt = functools.cache(lambda: Attempt(call, self._disk, may_trace=self._policy.capture != "never"))
        first_rungs, waits = entry.rungs, False
        while True:
            capture = None
            is_eager = waits or entry.is_eager
            try:
                if is_eager:
                    return self._run_eagerly(entry, call)
                if (capture := entry.fitting(call)) is None:
                    return self._capture(entry, call, attempt)
                if not (capture.is_stale and capture.may_miss_writes):
                    return self._replay(entry, capture, call)
                self._recheck(entry, capture)
            except _NotNowError:
                waits = True
            except Exception as error:
                rungs = entry.eager_rungs if is_eager else entry.rungs
                if len(rungs) == 1:
                    if not is_out_of_memory(error):  # the call was at fault, and not the rungs
                        entry.rungs, entry.record.backend = first_rungs, first_rungs[0]
                    raise
                phase = "replay" if capture or is_eager else "capture"
                self._ladder.step_down(entry, rungs, self.source.device, error, phase, lambda: attempt().eager)

    def _replay(self, entry: Entry, capture: Capture, call: Call) -> Any:
        if capture.is_stale:
            capture.refresh()
        outputs = self._within_limit(entry, capture, call, capture.run(call.inputs))
        self._programs.touch(capture)
        entry.record.replays += 1
        capture.account.replays += 1
        self._captures_in_a_row = 0
        if entry.pause.attempts:
            entry.pause = Pause()
            entry.said -= {SideEffectError.__name__, OpaqueValueError.__name__}
        return capture.answer(call, outputs)

    def _capture(self, entry: Entry, call: Call, attempt: Callable[[], Attempt]) -> Any:
        try:
            self._background.raise_failure(entry)
            self._wait_for_a_better_time(entry)
            return self._build(entry, call, attempt())
        except NotCachedError:
            entry.record.eager_because = 'capture is "never", and it is not in the cache'
        except (SideEffectError, OpaqueValueError) as error:
            if not (getattr(error, "may_settle", False) and entry.pause.attempts < 2):
                self._ladder.note_uncapturable(entry, entry.rungs, error)
            entry.record.eager_because = str(error)
        entry.pause.extend(self._policy.capture)
        raise _NotNowError

    def _wait_for_a_better_time(self, entry: Entry) -> None:
        mode = self._policy.capture
        if entry.pause.holds(mode, self.source.watch.mark):
            raise _NotNowError
        if mode == "background" and (entry.job or self._background.is_full):
            self._wait_for_background(entry)
        economises = (self._policy.economises or mode == "background") and not self._ladder.strict
        if economises and self._economy.holds_back(id(entry), entry.eager_seconds):
            if entry.is_news(_CHURNING):
                log.warning("%s: %s, so new ones run eagerly until they recur", self.source.name, _CHURNING)
            entry.record.eager_because = _CHURNING
            raise _NotNowError

    def _wait_for_background(self, entry: Entry) -> NoReturn:
        entry.record.eager_because = "its program is being built"
        self._ladder.events.send(BuildingAside())
        raise _NotNowError

    def _build(self, entry: Entry, call: Call, attempt: Attempt) -> Any:
        backend, record = self._ladder.backend(entry.rungs[0], self.source.device), entry.record
        attempt.stage.is_exact = entry.is_exact or not self.source.pack  # an encoder gains too little from 16 bits
        changed = changed_number(entry, call) or entry.changed
        if self._policy.capture == "background" and attempt.detach():
            self._say_what_changed(entry, changed)
            self._background.start(entry, attempt, backend)
            self._wait_for_background(entry)
        if entry.job:  # begun under another mode
            entry.close()
        with self._ladder.capturing(entry):
            started = time.perf_counter()
            try:
                attempt.watch()
                for known in entry.captures:
                    if attempt.lends_trace(known) and known.stage.binding.bind(call.numbers):
                        return self._answer(entry, call)
                self._programs.make_room()
                capture, outputs = attempt.build(backend, entry.trusts_cache)
            finally:
                record.capture_seconds += time.perf_counter() - started
        self._say_what_changed(entry, changed)
        entry.count(capture)
        self._keep(entry, capture)
        return capture.answer(call, self._within_limit(entry, capture, call, outputs))

    def _within_limit(self, entry: Entry, capture: Capture, call: Call, outputs: Tensors) -> Tensors:
        if needs_rounding_check(capture, call.inputs, outputs):
            with self._ladder.capturing(entry), self.source.phases.doing("check"):
                outputs = check_rounding(capture, entry.rungs[0], call.inputs, outputs)
            entry.record.check, entry.record.error_against_eager = capture.check, capture.error
        self._policy.note(self.source.name, capture.arithmetic)
        return outputs

    def _say_what_changed(self, entry: Entry, changed: str | None) -> None:
        if changed:
            entry.record.recaptured_because, entry.changed = f"{changed} changed", None
            if entry.is_news(changed):
                log.warning("%s needs another capture, because %s changed", self.source.name, changed)

    def _keep(self, entry: Entry, capture: Capture) -> None:
        record = entry.record
        entry.add(capture)
        self._programs.touch(capture)
        self._economy.add(capture.account)
        log.debug("%s [%s] is ready after %.1f s", record.stage, record.shape, capture.account.seconds)
        if capture.check == "unchecked":
            log.warning("%s [%s] is unchecked: there is no memory to run it eagerly", record.stage, record.shape)
        self._captures_in_a_row += 1
        if self._captures_in_a_row == _CAPTURES_BEFORE_ADVICE:
            log.warning(
                "%s was captured on %d calls in a row. Pass numbers that change as tensors, and keep shapes fixed.",
                self.source.name,
                _CAPTURES_BEFORE_ADVICE,
            )

    def _recheck(self, entry: Entry, capture: Capture) -> None:
        try:
            with self._ladder.capturing(entry):
                if recheck(capture):
                    return
            missed = None
        except MissedWriteError as error:
            missed = error
        capture.close()
        self.source.store.forget_constants(capture.stage.weights.records)
        entry.trusts_cache = False
        entry.record.rebuilds += 1
        if missed:
            self._ladder.note_missed_write(entry, missed)

    def _run_eagerly(self, entry: Entry, call: Call) -> Any:
        device, rung, started = self.source.device, entry.eager_rungs[0], time.perf_counter()
        try:
            result = call.run(on_host=rung == HOST)
            if rung != HOST:
                # The first call waits, so that a lazy device's compile error is laid at the right door.
                (device.flush if entry.eager_works else device.synchronize)()
                entry.eager_works = True
        except Exception:
            call.results.clear()
            raise
        entry.eager_seconds += time.perf_counter() - started
        entry.pause.after_call(self.source.watch.mark)
        self._policy.note(self.source.name, EAGER)
        entry.record.eager_calls += 1
        if not entry.captures:
            entry.record.backend = rung
        return result

    def _needs_gradients(self, call: Call) -> bool:
        if self._is_always_eager:
            return False
        self.source.watch.poll()
        return any(tensor.requires_grad for tensor in (*call.inputs, *self.source.weights))

    def _bypass(self, why: str, args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception | None = None) -> Any:
        """Answer a call that has no key."""
        source, entry = self.source, self._entries.named(why, why, [EAGER])
        if not entry.record.eager_calls and (rungs := self._entries.rungs())[0] not in (EAGER, HOST):
            if error:
                self._ladder.note_uncapturable(entry, rungs, error)
            else:
                log.warning("%s needs gradients and so runs eagerly; call it under torch.no_grad()", source.name)
            entry.record.eager_because = str(error or "the call needs gradients")
        entry.record.eager_calls += 1
        with running_inline(), source.device.own_kernels():
            return source.target(*args, **kwargs)

    def drop_programs(self) -> None:
        with self.source.device.lock:
            self._entries.drop("the weights' device")

    @contextmanager
    def unchanging(self) -> Iterator[None]:
        """Look for changed weights once, not on every call of a loop."""
        with self.source.device.lock:
            self.source.watch.poll()
            self._steady = True
            try:
                yield
            finally:
                self._steady = False

"""One call of a wrapped module, from top to bottom. Start reading the runtime here.

`Dispatcher.answer` finds the call's cache entry and looks for changes in the module. `decide` then chooses to replay a
program, to build one, to run by block, or to run eagerly. If that fails, the entry falls back to its next backend, and
`decide` is asked again.
"""

import enum
import functools
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from sdgraph.diagnosis.matcher import is_out_of_memory
from sdgraph.reporting.events import BuildingInBackground

from . import background, validate
from .blocks import Answer, Blocks, StageRun, running
from .cache import Capture, EntryTable, GraphEntry, Split, State
from .capture import CaptureAttempt
from .device import Device
from .engine import Engine
from .guards import hooks
from .module import WrapOptions, WrappedModule, nesting, running_module_code
from .policy import EAGER, HOST, Backoff, CaptureConfig, RecaptureThrottle
from .signature import TRANSFORMERS_CACHES, Call, OpaqueValueError, SideEffectError, Tensors, leaf_names
from .specialization import NotCachedError
from .trace.tracing import TraceError

log = logging.getLogger("sdgraph")

Built = tuple[Capture, Tensors]  # a new program, and its outputs for the call that built it

_MOST_BACKGROUND_CAPTURES = 4
_CAPTURES_BEFORE_ADVICE = 16
_NO_OPTIONS = WrapOptions()
_BUILDING = "its program is being built"
_THROTTLED = "its shapes or settings change too often for captures to pay"


class Action(enum.Enum):
    REPLAY = enum.auto()
    RECHECK = enum.auto()  # the weights have changed under a program that may miss that
    BUILD = enum.auto()
    BY_BLOCK = enum.auto()  # run the module's Python, with its blocks captured (blocks.py)
    EAGER = enum.auto()


def decide(
    entry: GraphEntry,
    capture: Capture | None,
    config: CaptureConfig,
    throttle: RecaptureThrottle,
    has_tried_to_build: bool,
    background_captures: int,
    module_id: int | None,
) -> tuple[Action, str | None]:
    """Return what a call does next, and a new reason for the report if it runs eagerly. This changes nothing."""
    if entry.state is State.EAGER_ONLY:
        return Action.EAGER, None
    if capture:
        return Action.RECHECK if capture.may_miss_writes and capture.weights.have_changed else Action.REPLAY, None
    if entry.state is State.BY_BLOCK:
        return Action.BY_BLOCK, None
    if config.mode == "background" and (entry.state is State.BUILDING or has_tried_to_build and entry.thread):
        return Action.EAGER, _BUILDING
    if has_tried_to_build or entry.backoff.is_waiting(config.mode, module_id):
        return Action.BY_BLOCK if entry.split else Action.EAGER, None
    if entry.shared and entry.shared.has_program:
        return Action.BUILD, None
    if config.mode == "background" and background_captures >= _MOST_BACKGROUND_CAPTURES:
        return Action.EAGER, _BUILDING
    if entry.shared and entry.shared.is_cheap:
        return Action.BUILD, None
    if config.throttles and throttle.refuses(id(entry.shared or entry), entry.eager_seconds):
        return Action.EAGER, _THROTTLED
    return Action.BUILD, None


class Dispatcher:
    """Answers the calls of one wrapped module. `name` is the module's stage in reports, such as `unet_step`."""

    def __init__(
        self, engine: Engine, target: Any, name: str, options: WrapOptions = _NO_OPTIONS, device: Device | None = None
    ) -> None:
        self._engine, self._device = engine, (device := device or engine.device)
        self.module = WrappedModule(target, name, options, device, engine.store_for(device), engine.phases)
        self._entries = EntryTable(self.module, engine.records, lambda: engine.config.mode)
        self._device_type, self._throttle = device.weight_device.type, RecaptureThrottle()
        self._is_always_eager = engine.fallback_chain(name, device)[0] == EAGER
        self._building: list[GraphEntry] = []  # the entries that have started a background capture
        self._polls_each_call, self._captures_in_a_row = True, 0
        self._blocks = Blocks(self.module, functools.partial(Dispatcher, engine, device=device))
        self._block_class = type(self.module.owner).__name__ if options.registry else ""  # "" for a stage
        self.latest = Answer(None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, device = self.module, self._device
        if nesting.depth:
            return module.target(*args, **kwargs)
        if device.process_id != os.getpid():
            device.follow_fork()
        with device.lock:
            if not device.turns.empty():
                background.serve_turns(device.turns)
            return self.answer(args, kwargs)

    def answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The caller holds the device's lock."""
        module, changes = self.module, self.module.changes
        if self._building and self._engine.may_switch_backend(module.name):
            self._collect_background_captures()
        if (weights_move := self._weights_move()) != changes.weights_are_inputs and not self._is_always_eager:
            self._entries.drop_everything("whether the weights are offloaded")
            changes.weights_are_inputs = weights_move
        if has_polled := changes.weights_are_inputs:  # the weights must be found before the call's key is made
            changes.poll()
        try:
            call = Call(args, kwargs, self._device_type, module.input_weights() if has_polled else ())
        except OpaqueValueError as error:
            return self._run_without_entry("opaque arguments", args, kwargs, error)
        if torch.is_grad_enabled() and self._needs_gradients(call):
            return self._run_without_entry("with gradients", args, kwargs)
        entry = self._entries.by_key.get(call.key) or self._entries.add_for(call, self._fallback_chain())
        if entry.captures or entry.thread or entry.backends_before_failure or entry.eager_backends == [HOST]:
            if self._polls_each_call and not has_polled:
                changes.poll()  # closes the programs if the module's structure has changed
            call.scalars = (*changes.state.scalars, *call.non_tensors.floats)
        if not entry.captures:
            self._plan(entry, call)
        return self._answer_from(entry, call)

    def _weights_move(self) -> bool:
        module, owner = self.module, self.module.owner
        if module.has_moved_weights or module.options.weights_move():
            return True
        # A block's own hooks are among those that its options look at.
        return owner is not None and not self._block_class and "forward" in vars(owner) and hooks.moves_weights(owner)

    def _plan(self, entry: GraphEntry, call: Call) -> None:
        """For an entry without a program: see whether it should run by block, and what its sibling blocks know."""
        if entry.split and entry.split.holds and not entry.split.holds():
            entry.split = None
        if entry.state is not State.CAPTURABLE and not entry.shared or entry.backoff.calls_left or entry.split:
            return
        entry.split = self._blocks.planned_split(call, self._entries.earlier_layouts(call))
        if self._block_class and not entry.split:
            self.module.changes.poll()
            call.scalars = (*self.module.changes.state.scalars, *call.non_tensors.floats)
            shared = entry.shared = self.module.shared_build(call)
            assert shared is not None
            *faster, last = entry.backends
            entry.backends = [*(backend for backend in faster if backend not in shared.failed_backends), last]
            shared.note_cost(call.inputs[: call.argument_count], entry.backends[0])
            if shared.siblings.failure:
                self._give_up_for_now(entry, shared.siblings.failure, is_lasting=True)

    def _answer_from(self, entry: GraphEntry, call: Call) -> Any:
        engine, module, first_backends, has_tried_to_build = self._engine, self.module, entry.backends, False
        attempts: list[CaptureAttempt] = []

        def attempt() -> CaptureAttempt:
            """It is made at its first use, and then serves every backend that is tried."""
            attempts[:] = attempts or [CaptureAttempt(module, call, engine.disk, engine.config.mode != "never")]
            return attempts[0]

        while True:
            capture, throttle = entry.capture_for(call), self._throttle_of(entry)
            module_id = module.changes.structure_id() if entry.backoff.calls_left and not capture else None
            building = len(self._building)
            action, reason = decide(entry, capture, engine.config, throttle, has_tried_to_build, building, module_id)
            try:
                if action is Action.EAGER:
                    return self._run_eagerly(entry, call, reason)
                if action is Action.BY_BLOCK:
                    return self._run_by_block(entry, functools.partial(self._run_module, entry, call))
                if capture is None:
                    if built := self._build(entry, call, attempt):
                        return self._finish(entry, call, *built, was_built=True)
                    has_tried_to_build = True
                elif action is Action.REPLAY:
                    return self._replay(entry, call, capture)
                else:
                    self._recheck(entry, capture)
            except Exception as error:
                backends = entry.eager_backends if action in (Action.EAGER, Action.BY_BLOCK) else entry.backends
                if len(backends) == 1:
                    if not is_out_of_memory(error):  # eager failed too, so the call was at fault and not the backends
                        entry.backends, entry.record.backend = first_backends, first_backends[0]
                    raise
                phase = "capture" if action is Action.BUILD else "replay"
                engine.fallbacks.fall_back(entry, backends, self._device, error, phase, lambda: attempt().eager)

    def _replay(self, entry: GraphEntry, call: Call, capture: Capture) -> Any:
        if capture.weights.have_changed:
            capture.refresh()
        result = self._finish(entry, call, capture, capture.run(call.inputs))
        self._engine.programs.touch(capture)
        entry.record.replays += 1
        capture.stats.replays += 1
        self._captures_in_a_row, capture.has_replayed = 0, True
        if entry.backoff.attempts:  # the module's side effects have ended, so new ones are worth a message again
            entry.backoff = Backoff()
            entry.logged -= {SideEffectError.__name__, OpaqueValueError.__name__}
        return result

    def _finish(
        self, entry: GraphEntry, call: Call, capture: Capture, outputs: Tensors, was_built: bool = False
    ) -> Any:
        if capture.needs_new_check(call.inputs, outputs):
            with self._engine.fallbacks.capturing(entry), self.module.phases.doing("check"):
                outputs = validate.check_rounding_again(capture, call.inputs, outputs)
            entry.record.check, entry.record.error_against_eager = capture.check, capture.error
        self._engine.arithmetics_used.add((self.module.name, capture.arithmetic))
        if self._block_class:  # its `Block` takes this away at once, since a capture keeps the old weights alive
            self.latest = Answer(capture.backend, capture, was_built)
        return capture.finish_call(call, outputs)

    def _build(self, entry: GraphEntry, call: Call, attempt: Callable[[], CaptureAttempt]) -> Built | None:
        """Return None if the call must be answered in another way."""
        entry.backoff.calls_left, throttle = 0, self._throttle_of(entry)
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
            entry.backoff.note_failure(self._engine.config.mode)
        except (SideEffectError, OpaqueValueError, TraceError) as error:
            has_blocks = self._blocks.exist()
            if isinstance(error, TraceError) and not has_blocks:
                raise  # a backend that needs no trace may still do
            is_lasting = not (getattr(error, "may_settle", False) and entry.backoff.attempts < 2)
            if is_lasting and (self._block_class or not has_blocks):  # a stage loses little by running by block
                self._engine.fallbacks.note_uncapturable(entry, entry.backends[0], error, self._block_class)
            if is_lasting and entry.shared:
                entry.shared.siblings.failure = str(error)
            self._give_up_for_now(entry, str(error), is_lasting)
        return None

    def _give_up_for_now(self, entry: GraphEntry, reason: str, is_lasting: bool) -> None:
        entry.record.eager_because, entry.split = reason, Split(reason) if is_lasting and self._blocks.exist() else None
        entry.backoff.note_failure(self._engine.config.mode, is_lasting and bool(entry.split or entry.shared))

    def _build_on_backend(self, entry: GraphEntry, call: Call, attempt: CaptureAttempt) -> Built | None:
        backend = self._engine.backend(entry.backends[0], self._device)
        changed = self._changed_float(entry, call) or entry.changed
        if self._engine.config.mode == "background" and not (entry.shared and entry.shared.has_program):
            self._building.append(entry)
            if attempt.start_in_background(backend, entry):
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
                capture, outputs = attempt.build(backend, entry)
            finally:
                entry.record.capture_seconds += time.perf_counter() - started
        self._log_recapture(entry, changed)
        entry.note_capture(capture)
        self._keep(entry, capture)
        return capture, outputs

    def _run_eagerly(self, entry: GraphEntry, call: Call, reason: str | None) -> Any:
        entry.record.eager_because = reason or entry.record.eager_because
        if reason == _BUILDING:
            self._engine.events.send(BuildingInBackground())
        elif reason == _THROTTLED:
            self._throttle_of(entry).refused.append(id(entry.shared or entry))
            if entry.is_first_mention(reason):
                log.warning("%s: %s, so new ones run eagerly until they recur", self.module.name, reason)
        started = time.perf_counter()
        result = self._run_module(entry, call, self._counting_work())
        entry.eager_seconds += time.perf_counter() - started
        self._note_eager_call(entry)
        return result

    def _run_by_block(self, entry: GraphEntry, run_module: Callable[[AbstractContextManager[Any]], Any]) -> Any:
        """`run_module` runs the module's own code inside the context that it is given."""
        assert entry.split is not None
        if not self._block_class and entry.record.by_block_because != entry.split.reason:
            entry.record.by_block_because = entry.split.reason
            if entry.is_first_mention("by block"):
                log.info("%s is captured by block: %s", self.module.name, entry.split.reason)
        run = (self._block_class and running.run) or StageRun(self._blocks.registry, entry.counts_work)
        result = run_module(self._blocks.intercepting(run))
        if not self._block_class:
            entry.counts_work = run.report_to(entry.record)
        self.latest = Answer(None)
        return result

    def _run_module(self, entry: GraphEntry, call: Call, inside: AbstractContextManager[Any]) -> Any:
        on_host = entry.eager_backends[0] == HOST
        module_id = self.module.changes.structure_id() if entry.backoff.calls_left else None
        try:
            result = self.module.run(call, on_host, inside)
            if not on_host:
                # The first call waits, so that a lazy device's compile error is raised here and not in a later call.
                (self._device.flush if entry.has_run_eagerly else self._device.synchronize)()
                entry.has_run_eagerly = True
        except Exception:
            call.results.clear()
            raise
        if module_id is not None:
            entry.backoff.note_eager_call(module_id, self.module.changes.structure_id())
        return result

    def _note_eager_call(self, entry: GraphEntry) -> None:
        self._engine.arithmetics_used.add((self.module.name, EAGER))
        entry.record.eager_calls += 1
        entry.record.backend = entry.record.backend if entry.captures else entry.eager_backends[0]
        self.latest = Answer(entry.eager_backends[0])

    def _counting_work(self) -> AbstractContextManager[Any]:
        """What an eager block computes counts as not captured."""
        return (self._block_class and running.run and running.run.counter) or nullcontext()

    def _throttle_of(self, entry: GraphEntry) -> RecaptureThrottle:
        return entry.shared.siblings.throttle if entry.shared else self._throttle

    def _recheck(self, entry: GraphEntry, capture: Capture) -> None:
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
        entry.trusts_cached_check = False
        entry.record.rebuilds += 1
        if missed:
            self._engine.fallbacks.note_missed_write(entry, missed)

    def _collect_background_captures(self) -> None:
        """A thread that failed stays with its entry, and the entry's next call raises its error."""
        for entry in [entry for entry in self._building if not entry.thread or entry.thread.outcome.done()]:
            if entry.thread and not entry.thread.has_failed:
                capture, entry.thread = entry.thread.outcome.result(), None
                self._engine.programs.make_room(entry.shared)
                self._keep(entry, capture)
            self._building.remove(entry)

    def _keep(self, entry: GraphEntry, capture: Capture) -> None:
        name, shape = self.module.name, entry.record.shape
        entry.add(capture)
        self._engine.programs.touch(capture)
        if capture.shared:
            capture.shared.captures.add(capture)
        if capture.stats not in (throttle := self._throttle_of(entry)).captures:
            throttle.captures.append(capture.stats)
        log.debug("%s [%s] is ready after %.1f s", name, shape, capture.build_seconds)
        if capture.check == "unchecked":
            log.warning("%s [%s] is unchecked: there is no memory to run it eagerly", name, shape)
        self._captures_in_a_row += 1
        if self._captures_in_a_row == _CAPTURES_BEFORE_ADVICE and not self._block_class:
            advice = "Pass numbers that change as tensors, and keep shapes fixed."
            log.warning("%s was captured on %d calls in a row. %s", name, _CAPTURES_BEFORE_ADVICE, advice)

    def _changed_float(self, entry: GraphEntry, call: Call) -> str | None:
        """Name a float that the entry's latest program is not valid for."""
        index = entry.captures[-1].specialization.scalars.invalid_scalar(call.scalars) if entry.captures else None
        snapshot = self.module.changes.snapshot
        if index is not None and index >= len(snapshot.scalar_rows):
            return leaf_names(call.spec, "number")[index - len(snapshot.scalar_rows)]
        return None if index is None else snapshot.name(snapshot.scalar_rows[index])

    def _log_recapture(self, entry: GraphEntry, changed: str | None) -> None:
        if changed:
            entry.record.recaptured_because, entry.changed = f"{changed} changed", None
            if entry.is_first_mention(changed):
                log.warning("%s needs another capture, because %s changed", self.module.name, changed)

    def _needs_gradients(self, call: Call) -> bool:
        if self._is_always_eager:
            return False
        self.module.changes.poll()
        return any(tensor.requires_grad for tensor in (*call.inputs, *self.module.tensors))

    def _run_without_entry(
        self, why: str, args: Any, kwargs: dict[str, Any], error: OpaqueValueError | None = None
    ) -> Any:
        """Run a call that has no signature, or that needs gradients. The report counts it under `why`."""
        entry, best = self._entries.by_key.get(why) or self._entries.add(why, why, [EAGER]), self._fallback_chain()[0]
        if not entry.has_run_eagerly and best not in (EAGER, HOST):
            entry.split = Split(str(error)) if error and self._blocks.exist() else None
            # A language model's layers are always given a cache, and their submodules are then the blocks.
            is_usual = entry.split and error and (not self._block_class or error.kind.__module__ == TRANSFORMERS_CACHES)
            if error and not is_usual:
                self._engine.fallbacks.note_uncapturable(entry, best, error, self._block_class)
            elif not error:
                log.warning("%s needs gradients and so runs eagerly; call it under torch.no_grad()", self.module.name)
            entry.record.eager_because = str(error or "the call needs gradients")
        entry.has_run_eagerly = True

        def run_module(inside: AbstractContextManager[Any]) -> Any:
            with running_module_code(), self._device.eager_kernels(), inside:
                return self.module.target(*args, **kwargs)

        if entry.split:
            return self._run_by_block(entry, run_module)
        result = run_module(self._counting_work())
        self._note_eager_call(entry)
        return result

    def _fallback_chain(self) -> list[str]:
        return self._engine.fallback_chain(self.module.name, self._device)

    def drop_programs(self) -> None:
        with self._device.lock:
            self._entries.drop_everything("the weights' device")
            self._blocks.drop_programs()

    @contextmanager
    def unchanging(self) -> Iterator[None]:
        """For a sampling loop: look for changes in the module once, and not on every call."""
        with self._device.lock:
            self.module.changes.poll()
            self._polls_each_call = False
            try:
                yield
            finally:
                self._polls_each_call = True


class Wrapped:
    """What `GraphRunner.wrap` returns. Reading, setting or deleting an attribute reaches the module itself."""

    _dispatcher: Dispatcher

    def __init__(self, dispatcher: Dispatcher) -> None:
        vars(self)["_dispatcher"] = dispatcher

    @property
    def sdgraph_target(self) -> Callable[..., Any]:
        return self._dispatcher.module.target

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._dispatcher(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "_dispatcher" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.sdgraph_target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.sdgraph_target, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.sdgraph_target, name)

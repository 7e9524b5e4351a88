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
from dataclasses import replace
from typing import Any

import torch

from sdgraph.diagnosis.matcher import is_out_of_memory
from sdgraph.host.disk_cache import DiskCache
from sdgraph.reporting.events import BuildingInBackground

from . import background, validate
from .arguments import ArgumentUse, OptionMask
from .blocks.interception import Blocks
from .blocks.report import Answer, StageRun, running
from .building import ProgramBuilder
from .cache import Capture, EntryTable, GraphEntry, Split, State
from .capture import CaptureAttempt
from .device import Device
from .engine import Engine
from .guards import hooks, libraries
from .module import WrapOptions, WrappedModule, nesting, running_module_code
from .policy import EAGER, HOST, Backoff, CaptureConfig
from .signature import (
    TRANSFORMERS_CACHES,
    Call,
    MaskedArguments,
    OpaqueValueError,
    SideEffectError,
    Tensors,
    describe_shapes,
)
from .variants import Variants

log = logging.getLogger("sdgraph")

_MOST_BACKGROUND_CAPTURES = 4
_NO_OPTIONS = WrapOptions()
_BUILDING = "its program is being built"
_THROTTLED = "its shapes or settings change too often for captures to pay"


class Action(enum.Enum):
    REPLAY = enum.auto()
    RECHECK = enum.auto()  # the weights have changed, and the program may hold stale copies of them
    BUILD = enum.auto()
    BY_BLOCK = enum.auto()  # run the module's Python, with its blocks captured (see blocks/)
    EAGER = enum.auto()


def decide(
    entry: GraphEntry,
    capture: Capture | None,
    config: CaptureConfig,
    has_tried_to_build: bool,
    background_captures: int,
    structure_id: int | None,
) -> tuple[Action, str | None]:
    """Return what a call does next, and a new reason for the report if it runs eagerly. This changes nothing.

    `capture` is the entry's program for this call, if it has one. `has_tried_to_build` is about this call alone.
    After a failed capture, the entry waits before it tries again (`Backoff`). `structure_id` changes when the caller
    changes the module, which ends that wait. `entry.split` is set if the entry has a reason to run by block.
    """
    if entry.state is State.EAGER_ONLY:
        return Action.EAGER, None
    if capture:
        return Action.RECHECK if capture.may_miss_writes and capture.weights.have_changed else Action.REPLAY, None
    if entry.state is State.BY_BLOCK:
        return Action.BY_BLOCK, None
    if config.mode == "background" and (entry.state is State.BUILDING or (has_tried_to_build and entry.thread)):
        return Action.EAGER, _BUILDING
    if has_tried_to_build or entry.backoff.is_waiting(config.mode, structure_id):
        return Action.BY_BLOCK if entry.split else Action.EAGER, None
    if entry.shared and entry.shared.has_program:
        return Action.BUILD, None
    if config.mode == "background" and background_captures >= _MOST_BACKGROUND_CAPTURES:
        return Action.EAGER, _BUILDING
    if entry.shared and entry.shared.is_cheap:
        return Action.BUILD, None
    if config.throttles and entry.throttle.refuses(id(entry.shared or entry), entry.eager_seconds):
        return Action.EAGER, _THROTTLED
    return Action.BUILD, None


class Dispatcher:
    """Answers the calls of one wrapped module. `name` is the module's stage in reports, such as `unet_step`."""

    def __init__(
        self,
        engine: Engine,
        target: Any,
        name: str,
        options: WrapOptions = _NO_OPTIONS,
        device: Device | None = None,
        mask: OptionMask | None = None,
    ) -> None:
        """`mask` is given for the dispatcher of one set of callables, which shares it with the module's first one."""
        self._engine, self._device = engine, (device := device or engine.device)
        self.module = WrappedModule(target, name, options, device, engine.store_for(device), engine.phases)
        self._entries = EntryTable(self.module, engine.records, lambda: engine.config.mode)
        self._device_type = device.weight_device.type
        self._is_always_eager = engine.fallback_chain(name, device)[0] == EAGER
        self._polls_each_call = True
        self._blocks = Blocks(self.module, functools.partial(Dispatcher, engine, device=device))
        self._mask = mask = mask or OptionMask(_argument_use(self.module, engine.disk))
        self._variants = Variants(
            lambda callables: Dispatcher(engine, target, name, replace(options, callables=callables), device, mask)
        )
        self._builder = ProgramBuilder(engine, self.module, self._entries, self._blocks.finder, mask)
        engine.dispatchers.add(self)
        self.latest = Answer(None)  # for a block: how its latest call was answered, until the `Block` has read that

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, device = self.module, self._device
        if nesting.depth:
            return module.target(*args, **kwargs)
        if device.process_id != os.getpid():
            device.follow_fork()
        with device.lock:
            if not device.turns.empty():  # a background capture has queued work that must run on a caller's thread
                background.serve_turns(device.turns)
            return self.answer(args, kwargs)

    def answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The caller holds the device's lock."""
        if self.module.options.blocks_of is not None:
            return self._run_host_function(args, kwargs)
        if not self._mask.is_active:
            return self._answer_call(args, kwargs, None)
        masked = self._mask.apply(args, kwargs)
        if not masked.callables:
            return self._answer_call(args, kwargs, masked)
        if (variant := self._variants.dispatcher_for(masked.callables)) is None:
            error = OpaqueValueError("it is given a new function on every call, which is neither a tensor nor a value")
            return self._run_without_signature("opaque arguments", args, kwargs, error)
        result = variant._answer_call(args, kwargs, masked)
        self.latest, variant.latest = variant.latest, Answer(None)
        return result

    def _answer_call(self, args: tuple[Any, ...], kwargs: dict[str, Any], masked: MaskedArguments | None) -> Any:
        module, changes = self.module, self.module.changes
        if self._builder.in_background and self._engine.may_switch_backend(module.name):
            self._builder.collect_background_captures()
        if (weights_move := self._weights_move()) != changes.weights_are_inputs and not self._is_always_eager:
            self._entries.drop_everything("whether the weights are offloaded")
            changes.weights_are_inputs = weights_move
        if changes.weights_are_inputs:  # offloaded weights are passed like arguments, so they must be found first
            changes.poll()
        try:
            weights = module.input_weights() if changes.weights_are_inputs else ()
            call = Call(args, kwargs, self._device_type, weights, masked, self._mask.use.written)
        except OpaqueValueError as error:
            if not (masked or self._is_always_eager) and self._mask.would_hide(args, kwargs):
                self._mask.is_active = True
                return self.answer(args, kwargs)
            return self._run_without_signature("opaque arguments", args, kwargs, error)
        if masked and masked.unread:  # the code may ask whether an unread option `is` one of the module's own objects
            call.key += (tuple(map(changes.snapshot.rows.get, map(id, masked.unread.values()))),)
        if torch.is_grad_enabled() and self._needs_gradients(call):
            return self._run_without_signature("with gradients", args, kwargs)
        entry = self._entries.by_key.get(call.key) or self._entries.add_for(call, self._fallback_chain())
        # Changes matter to a program, to a failure that they may cure, and to the CPU's copies of a device's weights.
        if entry.captures or entry.thread or entry.backends_before_failure or entry.eager_backends == [HOST]:
            if self._polls_each_call and not changes.weights_are_inputs:
                changes.poll()  # closes the programs if the module's structure has changed
            call.scalars = (*changes.state.scalars, *call.non_tensors.floats)
        if not entry.captures:
            self._builder.plan(entry, call)
        return self._answer_from(entry, call)

    def _weights_move(self) -> bool:
        """Whether the module's weights get other storage between calls, as with offloading."""
        module, owner = self.module, self.module.owner
        if module.has_moved_weights or module.is_rewritten_often or module.options.weights_move():
            return True
        # For a block, `options.weights_move` has already looked at the block's hooks.
        return (
            owner is not None
            and not self.module.block_class
            and "forward" in vars(owner)
            and hooks.moves_weights(owner)
        )

    def _answer_from(self, entry: GraphEntry, call: Call) -> Any:
        engine, module, first_backends, has_tried_to_build = self._engine, self.module, entry.backends, False
        attempts: list[CaptureAttempt] = []

        def attempt() -> CaptureAttempt:
            """It is made at its first use, and then serves every backend that is tried."""
            attempts[:] = attempts or [CaptureAttempt(module, call, engine.disk, engine.config.mode != "never")]
            return attempts[0]

        while True:
            capture, config = entry.capture_for(call), engine.block_config if module.block_class else engine.config
            structure_id = module.changes.structure_id() if entry.backoff.calls_left and not capture else None
            building = len(self._builder.in_background)
            action, reason = decide(entry, capture, config, has_tried_to_build, building, structure_id)
            try:
                if action is Action.EAGER:
                    return self._run_eagerly(entry, call, reason)
                if action is Action.BY_BLOCK:
                    return self._run_by_block(entry, functools.partial(self._run_module, entry, call))
                if capture is None:
                    if built := self._builder.build(entry, call, attempt):
                        return self._finish(entry, call, *built, was_built=True)
                    has_tried_to_build = True
                elif action is Action.REPLAY:
                    return self._replay(entry, call, capture)
                else:
                    self._builder.recheck(entry, capture)
            except Exception as error:
                backends = entry.eager_backends if action in (Action.EAGER, Action.BY_BLOCK) else entry.backends
                if len(backends) == 1:
                    if not is_out_of_memory(error):  # eager failed too, so the call was at fault and not the backends
                        entry.backends, entry.record.backend = first_backends, first_backends[0]
                    raise
                phase = "capture" if action is Action.BUILD else "replay"
                engine.fallbacks.fall_back(entry, backends, self._device, error, phase, lambda: attempt().eager)

    def _replay(self, entry: GraphEntry, call: Call, capture: Capture) -> Any:
        if call.written and call.results:  # the user's code has run, and has overwritten the program's inputs
            return self._run_eagerly(entry, call, None)
        if follows_a_write := capture.weights.have_changed:
            capture.refresh()
        if self.module.block_class:
            self.module.note_replay_of_block(follows_a_write)
        result = self._finish(entry, call, capture, capture.run(call.inputs))
        self._engine.programs.touch(capture)
        entry.record.replays += 1
        capture.stats.replays += 1
        self._builder.captures_in_a_row, capture.has_replayed = 0, True
        if entry.backoff.attempts:  # whatever prevented a capture has ended, so a new obstacle gets a new message
            entry.backoff = Backoff()
            entry.logged -= {SideEffectError.__name__, OpaqueValueError.__name__}
        return result

    def _finish(
        self, entry: GraphEntry, call: Call, capture: Capture, outputs: Tensors, was_built: bool = False
    ) -> Any:
        if not (was_built and call.written) and capture.needs_new_check(call.inputs, outputs):
            with self._engine.fallbacks.capturing(entry), self.module.phases.doing("check"):
                outputs = validate.check_rounding_again(capture, call.inputs, outputs)
            entry.record.check, entry.record.error_against_eager = capture.check, capture.error
        self._engine.arithmetics_used.add((self.module.name, capture.arithmetic))
        if self.module.block_class:
            self.latest = Answer(capture.backend, capture, was_built)
        return capture.finish_call(call, outputs)

    def _run_eagerly(self, entry: GraphEntry, call: Call, reason: str | None) -> Any:
        entry.record.eager_because = reason or entry.record.eager_because
        if reason == _BUILDING:
            self._engine.events.send(BuildingInBackground())
        elif reason == _THROTTLED:
            entry.throttle.refused.append(id(entry.shared or entry))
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
        if not self.module.block_class and entry.record.by_block_because != entry.split.reason:
            entry.record.by_block_because = entry.split.reason
            if entry.is_first_mention("by block"):
                log.info("%s is captured by block: %s", self.module.name, entry.split.reason)
        # A block inside a block joins the call of its stage.
        run = (self.module.block_class and running.run) or StageRun(self._blocks.finder.registry, entry.counts_work)
        result = run_module(self._blocks.intercepting(run))
        if not self.module.block_class:
            entry.counts_work = run.report_to(entry.record)
        self.latest = Answer(None)
        return result

    def _run_module(self, entry: GraphEntry, call: Call, inside: AbstractContextManager[Any]) -> Any:
        on_host = entry.eager_backends[0] == HOST
        structure_id = self.module.changes.structure_id() if entry.backoff.calls_left else None
        try:
            result = self.module.run(call, on_host, inside)
            if not on_host:
                # The first call waits, so that a lazy device's compile error is raised here and not in a later call.
                (self._device.flush if entry.has_run_eagerly else self._device.synchronize)()
                entry.has_run_eagerly = True
        except Exception:
            call.results.clear()
            raise
        if structure_id is not None:
            entry.backoff.note_eager_call(structure_id, self.module.changes.structure_id())
        return result

    def _note_eager_call(self, entry: GraphEntry) -> None:
        self._engine.arithmetics_used.add((self.module.name, EAGER))
        entry.record.eager_calls += 1
        entry.record.backend = entry.record.backend if entry.captures else entry.eager_backends[0]
        self.latest = Answer(entry.eager_backends[0])

    def _counting_work(self) -> AbstractContextManager[Any]:
        """If the stage that this block belongs to is measuring `captured_share`, return its counter of eager work."""
        return (self.module.block_class and running.run and running.run.counter) or nullcontext()

    def _needs_gradients(self, call: Call) -> bool:
        if self._is_always_eager:
            return False
        self.module.changes.poll()
        return any(tensor.requires_grad for tensor in (*call.inputs, *self.module.tensors))

    def _run_host_function(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For `blocks_of`. The arguments may be anything; their shapes only choose the report's entry."""
        shape = describe_shapes([value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)])
        entry = self._entries.by_key.get(shape) or self._entries.add(shape, shape, self._fallback_chain())
        entry.split = entry.split or Split("it was wrapped with blocks_of")

        def run_module(inside: AbstractContextManager[Any]) -> Any:
            with running_module_code(), inside:
                return self.module.target(*args, **kwargs)

        return self._run_by_block(entry, run_module)

    def _run_without_signature(
        self, why: str, args: Any, kwargs: dict[str, Any], error: OpaqueValueError | None = None
    ) -> Any:
        """Run a call whose arguments can't be a key, or that needs gradients. The report counts it under `why`."""
        entry, best = self._entries.by_key.get(why) or self._entries.add(why, why, [EAGER]), self._fallback_chain()[0]
        if not entry.has_run_eagerly and best not in (EAGER, HOST):
            entry.split = Split(str(error)) if error and self._blocks.finder.exist() else None
            # It is no fallback if a stage runs by block, or a language model's layer does because of its cache.
            is_expected = (
                entry.split and error and (not self.module.block_class or error.kind.__module__ == TRANSFORMERS_CACHES)
            )
            if error and not is_expected:
                self._engine.fallbacks.note_uncapturable(entry, best, error, self.module.block_class)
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
            self._variants.drop(keeps_library_functions=False)

    def release(self) -> None:
        """Free this dispatcher's programs, and its references to weights. Its traces stay."""
        with self._device.lock:
            self._entries.keep_traces()
            self._entries.drop_everything(None)
            self._variants.drop(keeps_library_functions=True)
            self.module.assume_steady_weights()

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


def _argument_use(module: WrappedModule, disk: DiskCache) -> ArgumentUse:
    """The blocks of one class learn from each other, and those of a library's class from earlier processes too."""
    if (registry := module.options.registry) is None:
        return ArgumentUse()
    if (kind := type(module.owner)) not in registry.argument_uses:
        registry.argument_uses[kind] = ArgumentUse(None if libraries.is_user_code(kind) else disk, kind)
    return registry.argument_uses[kind]

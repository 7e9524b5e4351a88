"""Turns one call into a checked program: observe the real call, build on a clone, and compare the two."""

import contextlib
import functools
import time
import traceback
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from sdgraph.host.disk_cache import DiskCache

from .background import Abandoned, CaptureThread
from .cache import Capture, GraphEntry
from .check import Check, EagerRun, ExactRun, MismatchError, TooCoarseError, are_identical
from .guards.outside_world import OutsideWorld
from .module import WrappedModule, stand_in_for
from .program import as_program, graph_mode
from .signature import ArgumentWriteError, Call, EditRecorder, OpaqueValueError, SideEffectError, Tensors, leaf_names
from .specialization import Backend, NotCachedError, Specialization
from .trace.tracing import TraceError
from .trace.work import WorkCounter, multiplications_in
from .validate import Validation
from .weights.weight import poll_weights


class ObservedCall(EagerRun):
    """The caller's own call, on the caller's own objects. It raises SideEffectError if a replay would differ."""

    def __init__(self, specialization: Specialization, call: Call) -> None:
        # The real call overwrites some inputs. The build and the check need them as they were.
        inputs = [t.clone() if i in call.written else t for i, t in enumerate(call.inputs)]
        super().__init__(specialization, inputs if call.written else call.inputs)
        self.call = call
        self.has_initialised_module = False  # library code added to its module, as transformers does with its hooks
        self.has_moved_generator = False  # the random generator's state changed, perhaps by another thread
        self._finding: Exception | None = None

    def expected(self) -> list[Tensor] | None:
        if self._finding:
            raise self._finding
        try:
            return super().expected()
        except (SideEffectError, OpaqueValueError) as error:
            self._finding = error
            raise

    def _run(self) -> None:
        call, module, device = self.call, self._specialization.module, self._specialization.device
        snapshot, recorder = module.changes.snapshot, EditRecorder(call.non_tensors.containers)
        generator_states, random_state = [read() for _, read in snapshot.hidden], device.random_state()
        on_host = device.placement.weights_on_host  # a copy on a lazy device would be compiled
        arguments, weights = call.inputs[: call.argument_count], module.input_weights()
        before = [(t.to("cpu" if on_host else None, copy=True), _shape_and_version(t)) for t in arguments]
        weights_before = [(id(weight), _shape_and_version(weight)) for weight in weights]
        world = OutsideWorld(snapshot.native_objects) if self._specialization.cache_key is None else None
        run = functools.partial(module.run, call, self._specialization.eager_on_host)
        result = world.observe(run) if world else run(device.reference_kernels())  # a user's code runs untouched
        try:
            device.synchronize()
        except Exception:
            call.results.clear()  # a lazy device reports its errors only now
            raise
        self.has_moved_generator = not torch.equal(random_state, device.random_state())
        for effect in self._effects_on_module():
            raise effect
        for (row, read), state in zip(snapshot.hidden, generator_states, strict=True):
            if read() != state:
                raise SideEffectError(f"uses {snapshot.name(row)}, which has a state of its own")
        if world and world.finding:  # the first call may only be loading a file, or printing a notice
            raise SideEffectError(world.finding, may_settle=True)
        module.changes.environment |= world.environment if world else {}
        written = [
            index
            for index, (tensor, (copy, marks)) in enumerate(zip(arguments, before, strict=True))
            if index not in call.written
            and (_shape_and_version(tensor) != marks or not are_identical([copy], [tensor]))
        ]
        if written:
            raise ArgumentWriteError(leaf_names(call.spec, "tensor")[written[0]], written)
        if weights_before != [(id(weight), _shape_and_version(weight)) for weight in module.input_weights()]:
            raise SideEffectError("changes a weight or a buffer")
        self.result_spec = recorder.flatten_outcome(result, outputs := list[Tensor]())
        self.outputs = [*outputs, *(arguments[index] for index in call.written)]
        if world and (shared := self._specialization.shared):
            shared.siblings.environment = (shared.siblings.environment or {}) | world.environment

    def _effects_on_module(self) -> Iterator[SideEffectError]:
        detector = self._specialization.module.changes
        change = detector.poll(thorough=True)
        if change.structure and change.structure.fills_a_gap and self._specialization.cache_key:
            self.has_initialised_module = True  # the trace will show whether the module goes on changing itself
        elif change.structure:
            yield SideEffectError(f"changes {change.structure.name}", may_settle=change.structure.fills_a_gap)
        if change.written:
            yield SideEffectError(f"writes to {change.written} in place")
        for index in sorted(detector.varying - self._specialization.scalars.symbolic):
            # The next trace takes this float as an input, and can then repeat the write.
            name = detector.snapshot.name(detector.snapshot.scalar_rows[index])
            yield SideEffectError(f"changes {name}", may_settle=True)


class CaptureAttempt:
    """One call's attempt at a program. Its trace and its eager outputs serve every backend that is tried."""

    def __init__(self, module: WrappedModule, call: Call, disk: DiskCache, may_trace: bool) -> None:
        module.changes.poll(thorough=True)
        if reason := module.changes.snapshot.unwatchable:
            raise SideEffectError(reason)
        call.scalars = (*module.changes.state.scalars, *call.non_tensors.floats)
        self.specialization = Specialization(module, call, disk, may_trace)
        self.eager: EagerRun = ObservedCall(self.specialization, call)
        self._check = Check(self.specialization, self.eager)
        self.has_reached_backend = False  # whether the latest `build` got as far as calling its backend

    @property
    def check_inputs(self) -> Tensors:
        return self._check.inputs

    @property
    def has_failed_eagerly(self) -> bool:
        """Whether the unwrapped module raises on this call. It runs now, unless it has already run."""
        with contextlib.suppress(Exception):
            if self.eager.failure is None:
                self.eager.expected()
                return False
        return True

    def forget_result_from_host(self) -> None:
        """The CPU has stood in for the device's eager mode. A fallback to eager must not take that for a success."""
        if isinstance(self.eager, ObservedCall) and not self.specialization.device.placement.weights_on_host:
            self.eager.call.results.clear()

    def observe_user_code(self) -> None:
        """Run the real call first, unless it is library code. Side effects must show before a clone repeats them."""
        shared = self.specialization.shared
        if shared and self.specialization.takes_a_siblings_path(self.eager.inputs):
            self.specialization.module.changes.environment |= shared.siblings.environment or {}
        elif self.specialization.cache_key is None:
            self._run_eagerly(self.eager)

    def extends(self, other: Capture) -> bool:
        with graph_mode():
            return self.specialization.extend_guards_of(other.specialization, self.eager.inputs)

    def build(self, backend: Backend, entry: GraphEntry) -> tuple[Capture, Tensors]:
        """Build a program and check it. Return it, with its outputs for the call."""
        started, self.has_reached_backend = time.perf_counter(), False
        validation = self._validation(backend, entry)
        check = self._check
        if not validation.passed:
            self.specialization.device.synchronize()
            if self._doubts_only_rounding(backend):
                check = Check(self.specialization, ExactRun(self.specialization, self.eager.inputs, backend))
                validation = Validation(self.specialization, backend.name, check, entry.trusts_cached_check)
            self._run_eagerly(check)  # before the build, so that the two don't need their memory at the same time
            if isinstance(self.eager, ObservedCall) and self.eager.has_initialised_module:
                self._detach_from_caller()
                validation = self._validation(backend, entry)
        specialization, inputs = self.specialization, self.eager.inputs
        device, phases = specialization.device, specialization.module.phases
        with phases.doing("check"), contextlib.ExitStack() as on_failure:
            on_failure.callback(setattr, specialization, "bound", None)
            device.synchronize()  # so that an earlier error of the device isn't blamed on this build
            with phases.doing("pack"), graph_mode():
                specialization.runs_trace, self.has_reached_backend = False, True
                program = backend.build(specialization, self._check.perturbed(inputs))
            capture = Capture(specialization, backend.name, as_program(program))
            on_failure.callback(capture.close)
            device.synchronize()
            built = time.perf_counter()
            with phases.doing(""):  # this run answers the call, so it doesn't count as start-up time
                outputs = capture.run_and_wait(inputs)
            assert specialization.result_spec is not None
            run_seconds, capture.result_spec = time.perf_counter() - built, specialization.result_spec
            if not specialization.runs_trace:
                specialization.guard_on_all_scalars()
            coarse = specialization.arithmetic
            capture.arithmetic = coarse.name if coarse else str(self._check.dtype).removeprefix("torch.")
            try:
                validation.run(capture, inputs, outputs)
            except MismatchError as error:
                if coarse:
                    raise TooCoarseError(coarse.name, error) from error
                raise
            if shared := specialization.shared:
                shared.multiplications = capture.multiplications = shared.multiplications or self._count_work()
            on_failure.pop_all()
        specialization.release()
        capture.build_seconds = time.perf_counter() - started - (run_seconds if specialization.shared else 0)
        capture.stats.run_seconds = run_seconds
        capture.stats.build_seconds += capture.build_seconds
        return capture, outputs

    def _doubts_only_rounding(self, backend: Backend) -> bool:
        """Whether this is a float32 block with int16 products, whose graph a sibling has already proven right."""
        specialization, shared = self.specialization, self.specialization.shared
        if not (shared and shared.is_coarse and backend.name == "fx") or specialization.must_be_exact:
            return False
        if self.eager.outputs is not None or not specialization.takes_a_siblings_path(self.eager.inputs):
            return False
        with graph_mode():
            specialization.trace(self.eager.inputs)
        return len(shared.traces) == 1 and self._check.is_in_float32

    def _count_work(self) -> int:
        if self.specialization.runs_trace:
            return multiplications_in(self.specialization.trace(self.eager.inputs).graph)
        with graph_mode(), WorkCounter() as counter:  # the program was recorded without a trace
            self.specialization(self.eager.inputs)
        return counter.multiplications

    def start_in_background(self, build: Callable[[], tuple[Capture, Tensors]], entry: GraphEntry) -> bool:
        """Answer the call eagerly, and `build` on another thread. Return False if there is no memory to run eagerly."""
        if self.eager.expected() is None:
            return False
        self._refuse_random_numbers()
        self._detach_from_caller()
        self.specialization.freeze()
        entry.thread = CaptureThread(lambda: self._build_in_background(build, entry))
        if self.specialization.shared:
            self.specialization.shared.thread = entry.thread
        return True

    def _build_in_background(self, build: Callable[[], tuple[Capture, Tensors]], entry: GraphEntry) -> Capture:
        device, weights = self.specialization.device, self.specialization.weights
        try:
            if device.placement.has_addresses:
                capture, _ = build()
            else:  # a lazy device joins the work of all threads into one graph, so this thread can only trace
                with contextlib.suppress(TraceError), graph_mode():
                    self.specialization.trace(self.eager.inputs)
                capture, _ = device.run_exclusively(graph_mode()(build))
        except Exception as error:
            poll_weights(weights.weights)
            if weights.have_changed:  # then the check compared old weights with new ones
                raise Abandoned from None
            traceback.clear_frames(error.__traceback__)  # they hold the failed attempt's tensors
            raise
        entry.record.capture_seconds += capture.build_seconds
        entry.note_capture(capture)
        return capture

    def _validation(self, backend: Backend, entry: GraphEntry) -> Validation:
        # A module that isn't prepacked, such as a text encoder, gains too little from int16 products.
        module = self.specialization.module
        self.specialization.must_be_exact = (
            entry.must_be_exact or module.is_rewritten_often or not module.options.prepacks
        )
        self.specialization.arithmetic, self.specialization.backend_name = None, backend.name
        return Validation(self.specialization, backend.name, self._check, entry.trusts_cached_check)

    def _run_eagerly(self, run: EagerRun | Check) -> None:
        if not self.specialization.may_trace:
            raise NotCachedError
        with self.specialization.module.phases.doing("check"):
            run.expected()
            self._refuse_random_numbers()

    def _detach_from_caller(self) -> None:
        """Go on with copies of the call's tensors, and with the module as the call has left it."""
        old, before = self.eager, self.specialization
        if isinstance(old, ObservedCall) and old.has_initialised_module:
            old.call.scalars = (*before.module.changes.state.scalars, *old.call.non_tensors.floats)
            self.specialization = Specialization(before.module, old.call, before.cache, before.may_trace)
            self.specialization.eager_on_host, self.specialization.on_lower = before.eager_on_host, before.on_lower
        with graph_mode():
            count = before.argument_count  # the inputs after these are weights, which are too large to copy
            weights = [stand_in_for(weight, weight.detach()) for weight in old.inputs[count:]]
            self.eager = EagerRun(self.specialization, [*(t.detach().clone() for t in old.inputs[:count]), *weights])
            self.eager.outputs = [tensor.detach().clone() for tensor in old.outputs or ()]
        self.eager.result_spec, self._check = old.result_spec, Check(self.specialization, self.eager)

    def _refuse_random_numbers(self) -> None:
        """Raise SideEffectError if the module draws random numbers.

        If the generator's state changed during the real call, another thread could have done that. So trace the
        module, and look for random operators.
        """
        if isinstance(self.eager, ObservedCall) and self.eager.has_moved_generator:
            state = torch.get_rng_state()
            try:
                with graph_mode():
                    self.specialization.trace(self.eager.inputs)
            except (TraceError, SideEffectError) as error:
                torch.set_rng_state(state)  # the traced code may have seeded the generator again
                raise SideEffectError("draws random numbers") from error


def _shape_and_version(tensor: Tensor) -> object:
    """The version shows a write that happened to leave this call's values as they were."""
    return tensor.shape, None if tensor.is_inference() else tensor._version

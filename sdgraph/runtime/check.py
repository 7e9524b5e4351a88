"""Compares a program with the eager module, and tells rounding from mistakes. docs/backends.md explains the tests."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from sdgraph._float32 import HALF_TYPES, is_only_stored, widen
from sdgraph.diagnosis.matcher import is_out_of_memory, needs_new_process
from sdgraph.quantized.operators import Unrounded
from sdgraph.reporting.report import summarise

from .device import EXACT_TOLERANCE
from .guards.subclasses import is_plain_tensor
from .guards.unread import OptionReadError
from .program import BoundGraph, graph_mode
from .signature import OpaqueValueError, SideEffectError, Tensors, TreeSpec
from .specialization import Backend, Specialization
from .trace.work import multiplications_in

log = logging.getLogger("sdgraph")

Run = Callable[[Tensors], Tensors]

_SURELY_ROUNDING = 0.5  # an error of up to this many epsilons of a half type needs no closer look
_FIXED_LIMIT = 16  # in epsilons; it applies where eager's own rounding can't be measured
_FEWEST_VALUES = 64  # with fewer values, eager may be close to float32 by luck
_MOST_VARIED_INPUTS = 4
_NEAR_SIBLING = 1.5
_COARSEST_FIRST = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class MismatchError(RuntimeError):
    """A program's result differs from eager's by more than rounding explains."""


class TooCoarseError(MismatchError):
    """The program that differs has products with fewer bits than its tensors, so exact products may pass."""

    def __init__(self, arithmetic: str, mismatch: MismatchError) -> None:
        super().__init__(f"with {arithmetic} products, {mismatch}")
        self.arithmetic = arithmetic


class EagerRun:
    """The eager module's outputs for some inputs. A clone computes them, once, however many backends are tried."""

    def __init__(self, specialization: Specialization, inputs: Tensors) -> None:
        self._specialization, self.inputs = specialization, inputs
        self.outputs: list[Tensor] | None = None
        self.result_spec: TreeSpec | None = None
        self.failure: Exception | None = None  # what the module raised

    def expected(self) -> list[Tensor] | None:
        """Return the outputs, or None if there is no memory to run eagerly."""
        if self.outputs is None and not (self.failure and is_out_of_memory(self.failure)):
            try:
                self._run()
            except (SideEffectError, OpaqueValueError, OptionReadError):
                raise
            except Exception as error:
                if self._may_work_on_host(error):
                    log.warning("eager mode failed too, so the check's reference is the CPU: %s", summarise(error))
                    self._specialization.eager_on_host = True
                    return self.expected()
                self.failure = error
                if not is_out_of_memory(error):
                    raise
                error.__traceback__ = None  # its frames hold the tensors that did fit
        return self.outputs

    def _may_work_on_host(self, error: Exception) -> bool:
        """Whether the error may be the compiler's fault on one operator, which a program could work around."""
        device = self._specialization.device
        if self._specialization.eager_on_host or not device.compiles_eager_mode:
            return False
        return not (is_out_of_memory(error) or needs_new_process(error)) and device.still_works()

    def _run(self) -> None:
        specialization, on_host = self._specialization, self._specialization.eager_on_host
        with torch.no_grad(), specialization.device.reference_kernels():
            outputs = specialization.run_eagerly([t.cpu() if on_host else t for t in self.inputs], on_host)
        specialization.device.synchronize()
        self.outputs, self.result_spec = outputs, specialization.result_spec


class ExactRun(EagerRun):
    """Stands in for eager where only the rounding of int16 products is in doubt. It runs a program without those.

    With quantised weights that is several times faster than eager, which unpacks each weight into memory.
    """

    def __init__(self, specialization: Specialization, inputs: Tensors, backend: Backend) -> None:
        super().__init__(specialization, inputs)
        self._backend = backend

    def _run(self) -> None:
        specialization = self._specialization
        specialization.must_be_exact, before = True, specialization.must_be_exact
        try:
            with graph_mode(), contextlib.closing(self._backend.build(specialization, self.inputs)) as program:
                self.outputs, self.result_spec = list(program(self.inputs)), specialization.result_spec
        finally:
            specialization.must_be_exact, specialization.bound, specialization.arithmetic = before, None, None


class Check:
    """Judges programs on the module's own check inputs (see WrapOptions), or else on the inputs of `call`."""

    def __init__(self, specialization: Specialization, call: EagerRun, uses_check_inputs: bool = True) -> None:
        self._specialization, self._device, self._call = specialization, specialization.device, call
        self._uses_check_inputs = uses_check_inputs
        self.float32_seconds = 0.0  # for the report: the time of the runs in float32

    @property
    def _on_host(self) -> bool:
        return self._specialization.eager_on_host

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        """The coarsest floating-point type among the inputs, the weights and autocast."""
        tensors = (*self._call.inputs, *self._specialization.weights.tensors())
        dtypes = {tensor.dtype for tensor in tensors if not is_only_stored(tensor)} | {self._specialization.autocast}
        return next((dtype for dtype in _COARSEST_FIRST if dtype in dtypes), torch.float32)

    @property
    def inputs(self) -> Tensors:
        return self._check_inputs[0] if self._check_inputs else self._call.inputs

    @property
    def is_in_float32(self) -> bool:
        """Whether the eager module rounds nothing to a half type or to int8."""
        return not self._epsilon

    @property
    def call_inputs(self) -> Tensors:
        return self._call.inputs

    def expected(self) -> list[Tensor] | None:
        """Return eager's outputs for `inputs`, or None if there is no memory to run eagerly."""
        expected = self._eager.expected()
        if self._check_inputs and expected and not are_finite(expected):  # the caller's inputs may not overflow
            self._check_inputs, self._eager = [], self._call
            return self._call.expected()
        return expected

    def judge(self, program: Run, outputs: Tensors, result_spec: TreeSpec) -> float:
        """Run all the tests on a program that gave these outputs for `inputs`. Return its error, or raise."""
        if result_spec != self._eager.result_spec:
            raise MismatchError("the output differs from eager in its structure or its plain values")
        error = self.compare(outputs)
        if self._epsilon or error > max(EXACT_TOLERANCE, self._arithmetic_limit):  # a frozen input could hide in it
            self._require_reactions(program, outputs)
        # With no error at all, the graph is right too. A graph with int8 products can't be run without their rounding.
        if self._epsilon and error and self._specialization.bound and not self._specialization.rounds_activations:
            self._compare_graph_in_float32(self._specialization.bound)
        return error

    def compare(self, outputs: Tensors, siblings_error: float = 0.0) -> float:
        """The distance test. Return the worst relative error against eager, or raise if rounding can't explain it.

        In half precision, most of that error is eager's own rounding, which takes a run in float32 to measure. That
        run is left out for a block whose error is near that of a sibling that has passed.
        """
        expected = self.expected()
        assert expected is not None
        for index, (got, wanted) in enumerate(zip(outputs, expected, strict=True)):
            if got.shape != wanted.shape or got.dtype != wanted.dtype:
                forms = (f"{tensor.dtype} {tuple(tensor.shape)}" for tensor in (got, wanted))
                raise MismatchError("output {} is {}; eager gives {}".format(index, *forms))
            if is_plain_tensor(got) and not is_plain_tensor(wanted):
                raise MismatchError(f"output {index} is a plain tensor; eager gives a {type(wanted).__name__}")
            if got.device != wanted.device and not self._on_host:
                raise MismatchError("the outputs are not on the devices where eager leaves them")
        errors = relative_errors(outputs, expected)
        for index, error in enumerate(errors):
            if self._epsilon:
                if not error <= _NEAR_SIBLING * siblings_error:
                    self._require_half_rounding(index, error, outputs[index], expected[index])
            elif not error <= (limit := max(self._device.float32_tolerance, self._arithmetic_limit)):
                raise _mismatch(index, error, f"limit {limit:g}")
        return max(errors, default=0.0)

    def headroom(self, error: float) -> float:
        """The factor by which an error could grow and stay within the limit of the program's arithmetic."""
        return math.inf if self._epsilon or not error else self._arithmetic_limit / error

    def perturbed(self, inputs: Tensors) -> list[Tensor]:
        """Copy inputs with other values. A program is built on those, so that a value frozen at capture shows."""
        # On a lazy device, the perturbation would join the module's graph and be compiled with it.
        count = self._specialization.argument_count  # the inputs after these are weights
        on_host = self._device.placement.weights_on_host
        return [*(perturbed(tensor.cpu() if on_host else tensor) for tensor in inputs[:count]), *inputs[count:]]

    @property
    def _epsilon(self) -> float:
        """That of the half type in use, or 0 if none is. Activations in int8 are about as coarse as bfloat16."""
        if self._specialization.rounds_activations:
            return torch.finfo(torch.bfloat16).eps
        return torch.finfo(self.dtype).eps if self.dtype in HALF_TYPES else 0.0

    @property
    def _arithmetic_limit(self) -> float:
        """The blocks of a stage share its limit. Their errors are independent, so their squares add up."""
        arithmetic, registry = self._specialization.arithmetic, self._specialization.module.options.registry
        return arithmetic.tolerance / math.sqrt(registry.block_count if registry else 1) if arithmetic else 0.0

    @functools.cached_property
    def _check_inputs(self) -> list[Tensors]:
        return self._specialization.check_inputs(self._call.inputs) if self._uses_check_inputs else []

    @functools.cached_property
    def _eager(self) -> EagerRun:
        return EagerRun(self._specialization, self.inputs) if self._check_inputs else self._call

    def _require_half_rounding(self, index: int, error: float, got: Tensor, wanted: Tensor) -> None:
        limit = _FIXED_LIMIT * self._epsilon
        if error <= _SURELY_ROUNDING * self._epsilon or (wanted.numel() < _FEWEST_VALUES and error <= limit):
            return
        exact = self._float32_outputs and self._float32_outputs[index]
        if isinstance(exact, Tensor) and exact.is_floating_point() and are_finite([wanted]):
            ours, eagers = relative_errors([got, wanted], [exact, exact])
            if not ours <= max(self._device.rounding_allowance * eagers, self._arithmetic_limit):
                raise _mismatch(index, error, f"and {ours:.2g} from float32, where eager is {eagers:.2g} from it")
        elif not error <= limit:
            raise _mismatch(index, error, f"limit {limit:.2g}")

    def _compare_graph_in_float32(self, bound: BoundGraph) -> None:
        """The graph test. In float32, a mistake of a pass shows even if it is far below half's rounding."""
        # A user's code is run no more often than it must be, and a lazy device would compile for minutes.
        is_library_code = self._specialization.cache_key is not None or self._check_inputs
        if not is_library_code or self._on_host or not (exact := self._float32_outputs):
            return
        if (outputs := self._in_float32(bound.run_without_rounded_constants)) is None:
            return
        eagers_errors = relative_errors(self.expected() or (), exact)
        for index, error in enumerate(relative_errors(outputs, exact)):
            # A card's float32 may be TF32, which rounds as float16 does.
            as_tf32 = eagers_errors[index] * torch.finfo(torch.float16).eps / self._epsilon
            limit = max(min(self._device.float32_tolerance, max(EXACT_TOLERANCE, 2 * as_tf32)), self._arithmetic_limit)
            if not error <= limit:
                raise _mismatch(index, error, f"limit {limit:.2g}, with its graph run in float32")

    def _require_reactions(self, program: Run, outputs: Tensors) -> None:
        """The reaction test. If the program has frozen an input, changing that input changes no bit of its outputs."""
        for inputs in self._inputs_with_one_change():
            if not are_identical(program(inputs), outputs):
                continue
            changed = EagerRun(self._specialization, inputs).expected()
            reaction = max(relative_errors(changed, self.expected() or ()), default=0.0) if changed else 0.0
            if reaction > max(self._epsilon / 4, EXACT_TOLERANCE):
                raise MismatchError(
                    f"the output differs from eager: it ignores an input that moves eager's by {reaction:.2g}"
                )

    def _inputs_with_one_change(self) -> Iterator[Tensors]:
        yield from self._check_inputs[1:]
        count = 0 if self._check_inputs else min(_MOST_VARIED_INPUTS, self._specialization.argument_count)
        for index, tensor in enumerate(self.inputs[:count]):
            yield [*self.inputs[:index], *self.perturbed([tensor]), *self.inputs[index + 1 :]]

    @functools.cached_property
    def _float32_outputs(self) -> Tensors | None:
        """What the eager module gives on the same weights when nothing is rounded to half; None if that is unknown."""
        traced = self._specialization.traced
        if traced and multiplications_in(traced.graph) > self._device.largest_float32_check:
            return None
        run = functools.partial(self._specialization.run_eagerly, on_host=self._on_host, may_autocast=False)
        return self._in_float32(run)

    def _in_float32(self, run: Run) -> Tensors | None:
        count = self._specialization.argument_count  # `Unrounded` widens the weights one at a time
        inputs = [*(widen(t.cpu() if self._on_host else t) for t in self.inputs[:count]), *self.inputs[count:]]
        started = time.perf_counter()
        try:
            with graph_mode(), Unrounded():
                outputs = run(inputs)
            self._device.synchronize()
            outputs = [tensor.cpu() for tensor in outputs]
        except Exception as error:  # there is no memory, or a kernel takes only half precision
            if needs_new_process(error):
                raise
            log.debug("%s can't run in float32 for its check: %s", self._specialization.module.name, error)
            return None
        finally:
            self.float32_seconds += time.perf_counter() - started
        return outputs if are_finite(outputs) else None


def are_identical(left: Tensors, right: Tensors) -> bool:
    return all(torch.allclose(a.cpu(), b.cpu(), 0, 0, equal_nan=True) for a, b in zip(left, right, strict=True))


def are_finite(tensors: Tensors) -> bool:
    return all(bool(tensor.cpu().isfinite().all()) for tensor in tensors)


def relative_errors(actual: Tensors, expected: Tensors) -> list[float]:
    return [_relative_l2_error(got.cpu(), wanted.cpu()) for got, wanted in zip(actual, expected, strict=True)]


def _relative_l2_error(got: Tensor, wanted: Tensor) -> float:
    if not (wanted.is_floating_point() or wanted.is_complex()):
        return 0.0 if torch.equal(got, wanted) else math.inf
    if not torch.equal(got.isfinite(), finite := wanted.isfinite()):
        return math.inf
    wide = torch.complex128 if wanted.is_complex() else torch.float64
    got, wanted = (torch.where(finite, tensor, 0).to(wide) for tensor in (got, wanted))
    return float((got - wanted).norm() / wanted.norm().clamp(min=1e-30))


def perturbed(tensor: Tensor) -> Tensor:
    """Integers may be indices, so they stay within their range."""
    if tensor.is_floating_point():
        return tensor * 0.4 + 0.173  # no round number stays as it was
    if tensor.dtype in (torch.int32, torch.int64) and tensor.dim() <= 1:  # a timestep, or a class label
        return torch.div(tensor, 3, rounding_mode="trunc")
    return torch.empty_like(tensor).copy_(tensor.roll(1, -1)) if tensor.dim() > 1 else tensor.clone()  # tokens, a mask


def _mismatch(index: int, error: float, detail: str) -> MismatchError:
    return MismatchError(f"output {index} differs from eager: relative error {error:.2g}, {detail}")

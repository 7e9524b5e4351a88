"""Tells a program's rounding from its mistakes. docs/backends.md explains the three tests."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from sdgraph._float32 import HALF_TYPES, InFloat32, is_only_stored, widen
from sdgraph.diagnosis.matcher import needs_new_process
from sdgraph.runtime.core import verify
from sdgraph.runtime.core.device import EXACT_TOLERANCE, graph_mode
from sdgraph.runtime.core.lowering import Lowered
from sdgraph.runtime.core.stage import Stage
from sdgraph.runtime.core.verify import MismatchError
from sdgraph.runtime.graph.structure import Outline, Tensors

from .eager_call import EagerCall

log = logging.getLogger("sdgraph")

Run = Callable[[Tensors], Tensors]

# In units of the half type's epsilon:
_SURELY_ROUNDING = 0.5
_UNMEASURED_LIMIT = 16  # where eager's own rounding can't be measured
_FEWEST_VALUES = 64  # with fewer, eager may be close to float32 by luck
_MOST_VARIED_INPUTS = 4
_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Check:
    """The inputs that programs are judged on, and what eager makes of them."""

    def __init__(self, stage: Stage, call: EagerCall, probing: bool = True) -> None:
        self._stage, self._device, self._call = stage, stage.device, call
        self._probing = probing

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        """The coarsest of the floating types that take part."""
        weights = [weight for weight in self._stage.weights.tensors() if not is_only_stored(weight)]
        dtypes = {tensor.dtype for tensor in (*self._call.inputs, *weights)} | {self._stage.autocast}
        return next((dtype for dtype in _TYPES if dtype in dtypes), torch.float32)

    @property
    def types(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def _epsilon(self) -> float:
        """That of the coarsest half type that takes part, or 0."""
        return torch.finfo(self.dtype).eps if self.dtype in HALF_TYPES else 0.0

    @property
    def _narrowing(self) -> float:
        """How far the program's own arithmetic may take it from float32."""
        return self._stage.arithmetic.tolerance if self._stage.arithmetic else 0.0

    def headroom(self, error: float) -> float:
        """The factor by which an error could grow and stay within the limit of the program's arithmetic."""
        return math.inf if self._epsilon or not error else self._narrowing / error

    @functools.cached_property
    def _probes(self) -> list[Tensors]:
        return self._stage.probes(self._call.inputs) if self._probing else []

    @property
    def inputs(self) -> Tensors:
        """The stage's own probe, or else the caller's inputs."""
        return self._probes[0] if self._probes else self._call.inputs

    @functools.cached_property
    def _eager(self) -> EagerCall:
        return EagerCall(self._stage, self.inputs) if self._probes else self._call

    def expected(self) -> list[Tensor] | None:
        """Return None if there is no memory to run eagerly."""
        expected = self._eager.expected()
        if self._probes and expected and not verify.are_finite(expected):  # the caller's inputs may not overflow
            self._probes, self._eager = [], self._call
            return self._call.expected()
        return expected

    def judge(self, program: Run, outputs: Tensors, outline: Outline) -> float:
        """Return the error of a new program's outputs, or raise if any test fails."""
        if outline != self._eager.outline:
            raise MismatchError("the output differs from eager in its structure or its plain values")
        error = self.compare(outputs)
        # sdgraph's own graph, run from Python, can't freeze what it is given.
        if self._epsilon or error > max(EXACT_TOLERANCE, self._narrowing):
            self._require_reactions(program, outputs)
        if self._epsilon and error and self._stage.lowered:  # any mistake would have moved some bit
            self._compare_graph(self._stage.lowered)
        return error

    def compare(self, outputs: Tensors) -> float:
        """Return the worst relative error against eager, or raise if rounding can't explain it."""
        expected = self.expected()
        assert expected is not None
        verify.require_same_form(outputs, expected)
        if not self._device.weights_on_host and [t.device for t in outputs] != [t.device for t in expected]:
            raise MismatchError("the outputs are not on the devices where eager leaves them")
        errors = verify.errors(outputs, expected)
        for position, error in enumerate(errors):
            if self._epsilon:
                self._require_rounding(position, error, outputs[position], expected[position])
            elif not error <= (limit := max(self._device.float32_tolerance, self._narrowing)):
                raise _mismatch(position, error, f"limit {limit:g}")
        return max(errors, default=0.0)

    def _require_rounding(self, position: int, error: float, got: Tensor, wanted: Tensor) -> None:
        if error <= _SURELY_ROUNDING * self._epsilon:
            return
        limit = _UNMEASURED_LIMIT * self._epsilon
        if wanted.numel() < _FEWEST_VALUES and error <= limit:
            return
        exact = self._exact and self._exact[position]
        if isinstance(exact, Tensor) and exact.is_floating_point() and verify.are_finite([wanted]):
            ours, eagers = verify.errors([got, wanted], [exact, exact])
            if not ours <= max(self._device.rounding_allowance * eagers, self._narrowing):
                raise _mismatch(position, error, f"and {ours:.2g} from float32, where eager is {eagers:.2g} from it")
        elif not error <= limit:
            raise _mismatch(position, error, f"limit {limit:.2g}")

    def _compare_graph(self, lowered: Lowered) -> None:
        """Run the rewritten graph in float32, where a mistake far below half's rounding shows."""
        # Foreign code is run no more often than it must be; a lazy device would compile for minutes.
        is_known = self._stage.identity is not None or self._probes
        if not is_known or self._device.weights_on_host or not self._exact:
            return
        outputs = self._in_float32(lowered.run_afresh)
        if outputs is None:
            return
        roundings = verify.errors(self.expected() or (), self._exact)
        for position, error in enumerate(verify.errors(outputs, self._exact)):
            # A card's float32 may be TF32, which rounds as float16 does.
            as_float16 = roundings[position] * torch.finfo(torch.float16).eps / self._epsilon
            limit = max(min(self._device.float32_tolerance, max(EXACT_TOLERANCE, 2 * as_float16)), self._narrowing)
            if not error <= limit:
                raise _mismatch(position, error, f"limit {limit:.2g}, with its graph run in float32")

    def _require_reactions(self, program: Run, outputs: Tensors) -> None:
        """A frozen input may move the result less than rounding does, but changing it then moves nothing at all."""
        for inputs in self._variants():
            if not verify.are_identical(program(inputs), outputs):
                continue
            changed = EagerCall(self._stage, inputs).expected()
            reaction = max(verify.errors(changed, self.expected() or ()), default=0.0) if changed else 0.0
            if reaction > max(self._epsilon / 4, EXACT_TOLERANCE):
                raise MismatchError(f"the output differs from eager: it ignores an input worth {reaction:.2g} of it")

    def _variants(self) -> Iterator[Tensors]:
        """Each differs from `inputs` in one thing."""
        if self._probes:
            yield from self._probes[1:]
            return
        inputs = self.inputs
        for position, tensor in enumerate(inputs[:_MOST_VARIED_INPUTS]):
            yield [*inputs[:position], self._stage.perturbed([tensor])[0], *inputs[position + 1 :]]

    @functools.cached_property
    def _exact(self) -> Tensors | None:
        """What the untouched module gives on the same weights when nothing is rounded to half."""
        on_host = self._device.weights_on_host
        return self._in_float32(lambda inputs: self._stage.call_plain(inputs, on_host, may_autocast=False))

    def _in_float32(self, run: Run) -> Tensors | None:
        inputs = [widen(tensor.cpu() if self._device.weights_on_host else tensor) for tensor in self.inputs]
        try:
            with graph_mode(), InFloat32():
                outputs = run(inputs)
            self._device.synchronize()
            outputs = [tensor.cpu() for tensor in outputs]
        except Exception as error:  # no memory, or a kernel that takes only half
            if needs_new_process(error):
                raise
            log.debug("%s can't run in float32 for its check: %s", self._stage.source.name, error)
            return None
        return outputs if verify.are_finite(outputs) else None


def _mismatch(position: int, error: float, detail: str) -> MismatchError:
    return MismatchError(f"output {position} differs from eager: relative error {error:.2g}, {detail}")

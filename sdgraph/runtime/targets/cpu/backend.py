"""`fx` on the CPU: a graph that calls the C kernels runs from a tape, or with its large blocks reused."""

from __future__ import annotations

from sdgraph.runtime.backends.fx import FxBackend
from sdgraph.runtime.core import verify
from sdgraph.runtime.core.lowering import Lowered
from sdgraph.runtime.core.program import LoweredProgram, Program
from sdgraph.runtime.core.stage import Stage
from sdgraph.runtime.graph.structure import Tensors

from . import recipes
from .kernels import operators, recycling, tape


class CpuProgram(LoweredProgram):
    def __init__(self, stage: Stage, lowered: Lowered, example: Tensors) -> None:
        super().__init__(lowered)
        self._stage, main = stage, lowered.main
        has_addresses = not any(constant.is_mkldnn for constant in lowered.constants)
        if operators.are_called_by(main.graph) and has_addresses and tape.suits(main.graph, lowered.ledger):
            self._main = tape.Tape(main.forward, lowered.constants, lowered.arguments(example), lowered.held_values)
            self.fingerprint, self.facts["taped"] = f"{lowered.fingerprint} taped", True
        elif operators.are_called_by(main.graph):
            self._main = recycling.Recycler(main.forward, lowered.ledger.may_keep_idle)

    def __call__(self, inputs: Tensors) -> Tensors:
        outputs = super().__call__(inputs)
        if self.lowered.arithmetic and not verify.are_finite(outputs):
            return self._stage(inputs)  # integers make NaN of infinity, and spread it further than eager does
        return outputs


class CpuBackend(FxBackend):
    def _program(self, stage: Stage, example: Tensors) -> Program:
        passes = recipes.exact_passes() if stage.is_exact else recipes.narrow_passes(self._device.precision == "mixed")
        return CpuProgram(stage, stage.lower(example, passes, copies_weights=False), example)

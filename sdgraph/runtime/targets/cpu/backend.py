"""`fx` on the CPU: a graph that calls the C kernels runs from a tape, or with its large blocks reused."""

from __future__ import annotations

from sdgraph.runtime.backends.fx import FxBackend
from sdgraph.runtime.core.lowering import Lowered
from sdgraph.runtime.core.program import LoweredProgram, Program
from sdgraph.runtime.graph.structure import Tensors

from .kernels import operators, recycling, tape


class CpuBackend(FxBackend):
    def _program(self, lowered: Lowered, example: Tensors) -> Program:
        main = lowered.main
        if not operators.are_called_by(main.graph):
            return LoweredProgram(lowered)
        if not tape.suits(main.graph):
            return LoweredProgram(lowered, recycling.Recycler(main.forward, lowered.ledger.may_keep_idle))
        taped = tape.Tape(main.forward, lowered.constants, lowered.arguments(example), lowered.held_values)
        program = LoweredProgram(lowered, taped)
        program.fingerprint, program.facts["taped"] = f"{lowered.fingerprint} taped", True
        return program

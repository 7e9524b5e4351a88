"""The rewritten graph, run from Python. It needs no compiler, and uses one if there is one."""

from __future__ import annotations

from sdgraph.runtime.core.device import Device
from sdgraph.runtime.core.lowering import Lowered
from sdgraph.runtime.core.program import LoweredProgram, Program
from sdgraph.runtime.core.stage import Stage, Tensors
from sdgraph.runtime.targets.cpu.kernels import operators, recycling, tape


class FxBackend:
    name = "fx"

    def __init__(self, device: Device) -> None:
        self._device = device

    def build(self, stage: Stage, example: Tensors) -> Program:
        lowered = Lowered(stage, example, self._device.passes(for_compiler=False))
        if not operators.are_called_by(lowered.main.graph):
            return LoweredProgram(lowered)
        if not tape.suits(lowered.main.graph):
            return LoweredProgram(lowered, recycling.Recycler(lowered.main.forward))
        arguments = lowered.arguments(example)
        program = LoweredProgram(
            lowered, tape.Tape(lowered.main.forward, lowered.constants, arguments, lowered.held_values)
        )
        program.fingerprint, program.facts["taped"] = f"{lowered.fingerprint} taped", True
        return program

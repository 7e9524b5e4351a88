"""The rewritten graph, run from Python. It needs no compiler."""

from __future__ import annotations

from sdgraph.runtime.core.device import Device
from sdgraph.runtime.core.program import LoweredProgram, Program
from sdgraph.runtime.core.stage import Stage
from sdgraph.runtime.graph.structure import Tensors


class FxBackend:
    name = "fx"

    def __init__(self, device: Device) -> None:
        self._device = device

    def build(self, stage: Stage, example: Tensors) -> Program:
        return self._program(stage, example)

    def _program(self, stage: Stage, example: Tensors) -> Program:
        return LoweredProgram(stage.lower(example, self._device.passes(for_compiler=False), copies_weights=False))

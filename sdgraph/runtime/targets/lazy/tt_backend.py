"""Tenstorrent's own compiler, on top of the XLA backend."""

from __future__ import annotations

from sdgraph.runtime.backends.compile import FoldedProgram
from sdgraph.runtime.core.device import Device
from sdgraph.runtime.core.lowering import Lowered
from sdgraph.runtime.core.program import Program
from sdgraph.runtime.core.stage import Stage, Tensors

_RUNS_UNTIL_REPLAY = 3  # with tracing on, the card compiles, records its trace, and only then replays


class TtBackend:
    name = "tt"

    def __init__(self, device: Device) -> None:
        self._device = device

    def build(self, stage: Stage, example: Tensors) -> Program:
        lowered = Lowered(stage, example, self._device.passes(for_compiler=True))
        program = FoldedProgram(lowered, self._device, "tt")
        for _ in range(_RUNS_UNTIL_REPLAY):
            program(example)
        return program

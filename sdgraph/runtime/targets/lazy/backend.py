"""The lowered stage, flushed once per call. The device's own cache then replays it."""

from __future__ import annotations

from sdgraph.runtime.core.device import Device
from sdgraph.runtime.core.lowering import Lowered
from sdgraph.runtime.core.program import LoweredProgram, Program
from sdgraph.runtime.core.stage import Stage
from sdgraph.runtime.graph.structure import Tensors


class FlushedProgram(LoweredProgram):
    def __init__(self, lowered: Lowered, device: Device) -> None:
        super().__init__(lowered)
        self._device = device
        device.flush()

    def __call__(self, inputs: Tensors) -> Tensors:
        outputs = super().__call__(inputs)
        self._device.launch(outputs)
        return outputs

    def refresh(self) -> None:
        super().refresh()
        self._device.flush()


class LazyBackend:
    def __init__(self, device: Device) -> None:
        self.name, self._device = device.torch_device.type, device

    def build(self, stage: Stage, example: Tensors) -> Program:
        program = FlushedProgram(stage.lower(example, self._device.passes(for_compiler=True)), self._device)
        program(example)
        return program

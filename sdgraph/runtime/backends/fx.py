"""The rewritten graph, run from Python. It needs no compiler, and uses one if there is one."""

from __future__ import annotations

from ..devices.base import Device
from ..lowering import Lowered
from ..stage import Stage, Tensors
from .base import LoweredProgram, Program


class FxBackend:
    name = "fx"

    def __init__(self, device: Device) -> None:
        self._device = device

    def build(self, stage: Stage, example: Tensors) -> Program:
        return LoweredProgram(Lowered(stage, example, self._device.passes(for_compiler=False)))

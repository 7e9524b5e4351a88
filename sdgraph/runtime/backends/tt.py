"""Tenstorrent's own compiler, on top of the XLA backend."""

from __future__ import annotations

from ..devices.base import Device
from ..lowering import Lowered
from ..stage import Stage, Tensors
from .base import Program
from .compile import compile_main
from .lazy import FlushedProgram

_RUNS_UNTIL_REPLAY = 3  # the card compiles, records its trace, and only then replays


class TtBackend:
    name = "tt"

    def __init__(self, device: Device) -> None:
        self._device = device

    def build(self, stage: Stage, example: Tensors) -> Program:
        lowered = Lowered(stage, example, self._device.passes(for_compiler=True))
        program = FlushedProgram(lowered, self._device, compile_main(lowered, "tt"))
        for _ in range(_RUNS_UNTIL_REPLAY):
            program(example)
        return program

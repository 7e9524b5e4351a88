"""torch.compile of the rewritten graph: whole graph, static shapes, weights as inputs."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch

from ..devices.base import Device
from ..lowering import Lowered
from ..stage import Stage, Tensors
from .base import LoweredProgram, Program
from .device_graph import LoweredGraph, on_device


def compile_main(lowered: Lowered, compiler: str, options: dict[str, Any] | None = None) -> Callable[..., Tensors]:
    """Compile a lowered stage's main graph, at its first call."""
    forward = type(lowered.main).forward
    # Dynamo counts recompiles per code object and gives up at eight. Each program gets its own.
    own_copy = types.FunctionType(forward.__code__.replace(), forward.__globals__, forward.__name__)
    compiled = torch.compile(own_copy, backend=compiler, options=options, fullgraph=True, dynamic=False)
    return lambda *arguments: compiled(None, *arguments)


class CompileBackend:
    def __init__(self, device: Device, compiler: str | None = None) -> None:
        self.name = f"compile:{compiler}" if compiler else "compile"
        self._device, self._compiler = device, compiler or "inductor"

    def build(self, stage: Stage, example: Tensors) -> Program:
        device = self._device
        # Only Inductor's kernels are known to be safe inside a device graph.
        is_recorded = self._compiler == "inductor" and f"{device.kind}:plain" in device.rungs
        example = on_device(device, example) if is_recorded else example
        lowered = Lowered(stage, example, device.passes(for_compiler=True))
        if is_recorded:
            main = compile_main(lowered, self._compiler, {"triton.cudagraphs": False})
            return LoweredGraph(device, lowered, example, main)
        program = LoweredProgram(lowered, compile_main(lowered, self._compiler))
        program(example)
        return program

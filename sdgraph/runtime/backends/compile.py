"""torch.compile of the rewritten graph: whole graph, static shapes, weights as inputs."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch

from sdgraph.runtime.core.device import Device
from sdgraph.runtime.core.lowering import Lowered
from sdgraph.runtime.core.program import LoweredProgram, Program
from sdgraph.runtime.core.stage import Stage
from sdgraph.runtime.graph.structure import Tensors
from sdgraph.runtime.rungs import AUTOTUNE

from .device_graph import LoweredGraph, on_device


def compile_alone(function: Callable[..., Any], compiler: str, options: dict[str, Any] | None) -> Callable[..., Any]:
    # Dynamo counts recompiles per code object and gives up at eight. Each program gets its own.
    own_copy = types.FunctionType(function.__code__.replace(), function.__globals__, function.__name__)
    return torch.compile(own_copy, backend=compiler, options=options, fullgraph=True, dynamic=False)


def compile_main(lowered: Lowered, compiler: str, options: dict[str, Any] | None = None) -> Callable[..., Tensors]:
    """Compile a lowered stage's main graph, at its first call."""
    compiled = compile_alone(type(lowered.main).forward, compiler, options)
    return lambda *arguments: compiled(None, *arguments)


def _autotuning_options() -> dict[str, Any]:
    from torch._inductor import list_mode_options

    return dict(list_mode_options("max-autotune-no-cudagraphs"))


class CompileBackend:
    def __init__(self, device: Device, compiler: str | None = None) -> None:
        self.name = f"compile:{compiler}" if compiler else "compile"
        self._device, self._compiler = device, "inductor" if compiler in (None, AUTOTUNE) else str(compiler)
        self._options = _autotuning_options() if compiler == AUTOTUNE else {}

    def build(self, stage: Stage, example: Tensors) -> Program:
        device = self._device
        # Only Inductor's kernels are known to be safe inside a device graph.
        is_recorded = self._compiler == "inductor" and f"{device.kind}:plain" in device.rungs
        example = on_device(device, example) if is_recorded else example
        lowered = stage.lower(example, device.passes(for_compiler=True), copies_weights=self._compiler != "inductor")
        if is_recorded:
            main = compile_main(lowered, self._compiler, self._options | {"triton.cudagraphs": False})
            return LoweredGraph(device, lowered, example, main)
        program = LoweredProgram(lowered, compile_main(lowered, self._compiler, self._options or None))
        program.follows_weights = self._compiler == "inductor"  # another may keep a copy
        program(example)
        return program

"""torch.compile of the rewritten graph: whole graph, static shapes, weights as inputs."""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from sdgraph.runtime.core.device import Device
from sdgraph.runtime.core.lowering import Lowered
from sdgraph.runtime.core.program import LoweredProgram, Program
from sdgraph.runtime.core.stage import Stage, Tensors

from .device_graph import LoweredGraph, on_device

# These prepare weights once, at compile time, but only those that are a module's parameters.
_FOLDING_COMPILERS = ("migraphx", "tt")


def _compile(function: Callable[..., Any], compiler: str, options: dict[str, Any] | None) -> Callable[..., Any]:
    # Dynamo counts recompiles per code object and gives up at eight. Each program gets its own.
    own_copy = types.FunctionType(function.__code__.replace(), function.__globals__, function.__name__)
    return torch.compile(own_copy, backend=compiler, options=options, fullgraph=True, dynamic=False)


def compile_main(lowered: Lowered, compiler: str, options: dict[str, Any] | None = None) -> Callable[..., Tensors]:
    """Compile a lowered stage's main graph, at its first call."""
    compiled = _compile(type(lowered.main).forward, compiler, options)
    return lambda *arguments: compiled(None, *arguments)


def _with_parameters(lowered: Lowered) -> fx.GraphModule:
    """The main graph as a module that owns its constants."""
    graph, holder = copy.deepcopy(lowered.main.graph), nn.Module()
    for placeholder, constant in zip(list(graph.nodes), lowered.constants, strict=False):
        holder.register_parameter(placeholder.name, nn.Parameter(constant, requires_grad=False))
        placeholder.op, placeholder.target = "get_attr", placeholder.name
    return fx.GraphModule(holder, graph)


class FoldedProgram:
    """For a compiler that keeps its own, prepared copy of the weights. New weights are compiled again."""

    def __init__(self, lowered: Lowered, device: Device, compiler: str) -> None:
        self._lowered, self._device, self._compiler = lowered, device, compiler
        self.fingerprint = lowered.fingerprint
        self.facts: dict[str, object] = {"operators": lowered.operators}
        self.refresh()

    def __call__(self, inputs: Tensors) -> Tensors:
        arguments = self._lowered.arguments(inputs)
        outputs = self._lowered.own(self._main(*arguments), arguments)
        self._device.launch(outputs)
        return outputs

    def refresh(self) -> None:
        self._lowered.refresh()
        module = _with_parameters(self._lowered)
        self._main = functools.partial(_compile(type(module).forward, self._compiler, None), module)
        self._device.flush()

    def close(self) -> None:
        del self._lowered, self._main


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
        program: Program
        if self._compiler in _FOLDING_COMPILERS:
            program = FoldedProgram(lowered, device, self._compiler)
        else:
            program = LoweredProgram(lowered, compile_main(lowered, self._compiler))
            program.follows_weights = self._compiler == "inductor"  # another may keep a copy
        program(example)
        return program

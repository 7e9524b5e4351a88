"""Backends that give the rewritten graph to torch.compile, as one graph with static shapes."""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from sdgraph.runtime.device import Device
from sdgraph.runtime.passes.quantized import unpack_in_graph
from sdgraph.runtime.policy import AUTOTUNE
from sdgraph.runtime.program import BoundGraph, GraphProgram, Program
from sdgraph.runtime.signature import Tensors
from sdgraph.runtime.specialization import Specialization

from .device_graph import RecordedGraph, on_device, suits_recording


class CompileBackend:
    """The weights are inputs of the compiled graph."""

    def __init__(self, device: Device, compiler: str | None = None) -> None:
        self.name = f"compile:{compiler}" if compiler else "compile"
        self._device, self._compiler = device, "inductor" if compiler in (None, AUTOTUNE) else str(compiler)
        self._options: dict[str, Any] = {}
        if compiler == AUTOTUNE:
            from torch._inductor import list_mode_options

            self._options = dict(list_mode_options("max-autotune-no-cudagraphs"))

    def build(self, specialization: Specialization, example: Tensors) -> Program:
        device, is_inductor = self._device, self._compiler == "inductor"
        # Only Inductor's kernels are known to be safe inside a device graph.
        is_recorded = (
            is_inductor and f"{device.kind}:plain" in device.backends and suits_recording(specialization, example)
        )
        example = on_device(device, example) if is_recorded else example
        passes = [unpack_in_graph, *device.passes("compiled")]
        bound = specialization.lower(example, passes, copies_weights=not is_inductor)
        options = self._options | ({"triton.cudagraphs": False} if is_recorded else {})
        main = bound.graph.shared.get("compiled") or _compile(bound.main, self._compiler, options or None)
        if is_inductor or specialization.weights_are_inputs or self._compiler == "hpu_backend":
            bound.graph.shared["compiled"] = main  # another compiler may keep the first block's weights
        if is_recorded:
            return RecordedGraph(device, bound, example, main)
        program = GraphProgram(bound, main)
        program.follows_weights = is_inductor  # another compiler may keep a copy of them
        program(example)
        return program


class FoldingBackend:
    """For compilers that prepare weights at compile time, and do so only for a module's own parameters."""

    warm_up_runs = 1

    def __init__(self, device: Device, compiler: str) -> None:
        self.name, self._device, self._compiler = f"compile:{compiler}", device, compiler

    def build(self, specialization: Specialization, example: Tensors) -> Program:
        bound = specialization.lower(example, [unpack_in_graph, *self._device.passes("compiled")])
        program = _FoldedProgram(bound, self._device, self._compiler)
        for _ in range(self.warm_up_runs):
            program(example)
        return program


class _FoldedProgram(GraphProgram):
    """The compiler keeps its own copy of the weights, so new weights are compiled again."""

    follows_weights = False

    def __init__(self, bound: BoundGraph, device: Device, compiler: str) -> None:
        super().__init__(bound)
        self._device, self._compiler = device, compiler
        self.refresh()

    def __call__(self, inputs: Tensors) -> Tensors:
        arguments = self.bound.arguments(inputs)
        outputs = self.bound.own(self.main(*arguments), arguments)
        self._device.launch(outputs)
        return outputs

    def refresh(self) -> None:
        self.bound.refresh()
        graph, holder = copy.deepcopy(self.bound.main.graph), nn.Module()
        for placeholder, constant in zip(list(graph.nodes), self.bound.constants, strict=False):
            holder.register_parameter(placeholder.name, nn.Parameter(constant, requires_grad=False))
            placeholder.op, placeholder.target = "get_attr", placeholder.name
        self.main = _compile(fx.GraphModule(holder, graph), self._compiler, None)
        self._device.flush()


def _compile(module: fx.GraphModule, compiler: str, options: dict[str, Any] | None) -> Callable[..., Tensors]:
    """The compiling happens at the first call of the result."""
    # Dynamo counts recompiles for each code object, and gives up at eight. So each program gets its own code object.
    forward = type(module).forward
    own_copy = types.FunctionType(forward.__code__.replace(), forward.__globals__, forward.__name__)
    compiled = torch.compile(own_copy, backend=compiler, options=options, fullgraph=True, dynamic=False)
    return functools.partial(compiled, module)

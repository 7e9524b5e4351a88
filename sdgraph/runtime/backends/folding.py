"""torch.compile backends that prepare weights at compile time, but only those that are a module's parameters."""

from __future__ import annotations

import copy
import functools

from torch import fx, nn

from sdgraph.runtime.core.device import Device
from sdgraph.runtime.core.lowering import Lowered
from sdgraph.runtime.core.program import Program
from sdgraph.runtime.core.stage import Stage
from sdgraph.runtime.graph.structure import Tensors

from .compile import compile_alone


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
        self._main = functools.partial(compile_alone(type(module).forward, self._compiler, None), module)
        self._device.flush()

    def close(self) -> None:
        del self._lowered, self._main


class FoldingBackend:
    warm_up_runs = 1

    def __init__(self, device: Device, compiler: str) -> None:
        self.name = f"compile:{compiler}"
        self._device, self._compiler = device, compiler

    def build(self, stage: Stage, example: Tensors) -> Program:
        lowered = stage.lower(example, self._device.passes(for_compiler=True))
        program = FoldedProgram(lowered, self._device, self._compiler)
        for _ in range(self.warm_up_runs):
            program(example)
        return program

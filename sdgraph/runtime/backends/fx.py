"""The `fx` backend runs the rewritten graph from Python."""

from sdgraph.runtime.device import Device
from sdgraph.runtime.program import GraphProgram, Program
from sdgraph.runtime.signature import Tensors
from sdgraph.runtime.specialization import Specialization


class FxBackend:
    name = "fx"

    def __init__(self, device: Device) -> None:
        self._device = device

    def build(self, specialization: Specialization, example: Tensors) -> Program:
        return GraphProgram(specialization.lower(example, self._device.passes("interpreted"), copies_weights=False))

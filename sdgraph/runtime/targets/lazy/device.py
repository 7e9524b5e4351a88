"""PyTorch's own lazy-tensor device, which computes on the CPU, and the backend that it shares with XLA."""

import contextlib
from collections.abc import Sequence

import torch
import torch._lazy
import torch._lazy.ts_backend
from torch import Tensor

from sdgraph._errors import InputError
from sdgraph.runtime.device import Device, GraphUse, Placement
from sdgraph.runtime.passes.plan import Pass
from sdgraph.runtime.passes.quantized import unpack_in_graph
from sdgraph.runtime.policy import HOST
from sdgraph.runtime.program import BoundGraph, GraphProgram, Program
from sdgraph.runtime.signature import Tensors
from sdgraph.runtime.specialization import Specialization

from .lazy_operators import lazy_operators

_lazy_core_users: list[str] = []


def claim_lazy_core(user: str) -> None:
    """torch's lazy-tensor core serves one backend per process, and a second would crash it."""
    if _lazy_core_users not in ([], [user]):
        raise InputError(f"device {user} can't share a process with device {_lazy_core_users[0]}")
    _lazy_core_users[:] = [user]


class LazyDevice(Device):
    kind = "lazy"
    backends = ("lazy", HOST)
    default_dtype = torch.float32
    half_dtype = torch.bfloat16
    placement = Placement(traces_on_host=True, weights_on_host=True, has_addresses=False)

    def __init__(self, index: int | None = None) -> None:
        super().__init__(index)
        claim_lazy_core(self.kind)
        # The last backend to register gets the lazy-tensor core, and diffusers would import torch_xla later.
        with contextlib.suppress(ImportError):
            import torch_xla  # noqa: F401
        with contextlib.suppress(RuntimeError):  # a second call raises, and the user may have made the first
            torch._lazy.ts_backend.init()

    def passes(self, use: GraphUse) -> list[Pass]:
        return [lazy_operators]

    def flush(self) -> None:
        torch._lazy.mark_step()

    def launch(self, results: Sequence[Tensor]) -> None:
        # mark_step would add each input to the graph's outputs on its first use, and so compile another graph.
        torch._C._lazy._sync_multi(list(results), [], wait=False, sync_ltc_data=True)

    def synchronize(self) -> None:
        try:
            self.flush()
            torch._lazy.wait_device_ops()
        except RuntimeError:
            # The device raises each error twice; the second would hit the next, valid computation.
            with contextlib.suppress(RuntimeError):
                torch._lazy.wait_device_ops()
            raise


class FlushedProgram(GraphProgram):
    """Runs the graph on lazy tensors, and flushes once. The device's own cache of compiled graphs does the replay."""

    def __init__(self, bound: BoundGraph, device: Device) -> None:
        super().__init__(bound)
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

    def build(self, specialization: Specialization, example: Tensors) -> Program:
        bound = specialization.lower(example, [unpack_in_graph, *self._device.passes("compiled")])
        program = FlushedProgram(bound, self._device)
        program(example)
        return program

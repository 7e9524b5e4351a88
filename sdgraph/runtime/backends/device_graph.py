"""Records a module as a CUDA, XPU or HPU graph, and replays it over input buffers of its own."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sdgraph.runtime import background
from sdgraph.runtime.device import Device
from sdgraph.runtime.program import BoundGraph, GraphProgram, InputBuffers, Program, graph_mode
from sdgraph.runtime.signature import Tensors
from sdgraph.runtime.specialization import Specialization

_LARGEST_INPUT_BYTES = 1 << 29
_HOST_READS = frozenset(
    {"item", "tolist", "numpy", "cpu", "equal", "allclose", "is_nonzero"}
    | {"__bool__", "__int__", "__float__", "__index__", "__array__"}
)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause Python's garbage collector. The destructor of another device graph would break a recording."""
    collecting = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if collecting:
            gc.enable()


class _NoHostReads(TorchFunctionMode):
    """Gaudi and older ROCm let a capture read a tensor's value, and silently freeze it."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self._device_type = device_type

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_ours = args and isinstance(args[0], Tensor) and args[0].device.type == self._device_type
        if not (is_ours and name in _HOST_READS):
            result = func(*args, **(kwargs or {}))
            if not (is_ours and name == "to" and result.device.type != self._device_type):
                return result
        raise RuntimeError(f".{name}() reads a tensor on the host, which is not permitted while capturing a graph")


class _Replayer:
    """A device graph of `run`, and its input buffers."""

    def __init__(self, device: Device, run: Callable[[Tensors], Tensors], inputs: InputBuffers) -> None:
        self._inputs = inputs
        buffers = self._inputs.buffers
        if background.is_background_thread():
            run(buffers)  # whatever compiles at its first run does so here, and doesn't hold up a caller
            device.synchronize()
        self._recording = device.run_exclusively(graph_mode()(lambda: device.recorder.record(lambda: run(buffers))))

    def __call__(self, arguments: Tensors) -> Tensors:
        self._inputs.load(arguments)
        self._recording.replay()
        return self._recording.outputs

    def close(self) -> None:
        del self._inputs
        self._recording.close()


def on_device(device: Device, inputs: Tensors) -> list[Tensor]:
    """Upload the inputs that are on the CPU. A device graph can't read host memory, and would freeze a host scalar."""
    kind = device.weight_device.type
    return [tensor if tensor.device.type == kind else device.upload(tensor) for tensor in inputs]


def suits_recording(specialization: Specialization, example: Tensors) -> bool:
    """A device graph keeps a copy of its inputs. That is too much for offloaded weights, or a video VAE's cache."""
    return not specialization.weights_are_inputs and sum(tensor.nbytes for tensor in example) <= _LARGEST_INPUT_BYTES


class UnrecordedGraph(GraphProgram):
    """The rewritten graph, launched from Python."""

    def __init__(self, device: Device, bound: BoundGraph) -> None:
        super().__init__(bound)
        self._device, self.facts["recorded"] = device, False

    def __call__(self, inputs: Tensors) -> Tensors:
        outputs = super().__call__(inputs)
        self._device.flush()
        return outputs


class _BlockBuffers:
    """The input and output buffers that the recordings of sibling blocks share. Only one block runs at a time."""

    def __init__(self, arguments: Tensors, outputs: Tensors) -> None:
        self.inputs, self.outputs = InputBuffers(arguments, 0), [torch.empty_like(output) for output in outputs]

    def keep(self, outputs: Tensors) -> Tensors:
        return [buffer.copy_(output) for buffer, output in zip(self.outputs, outputs, strict=False)] or outputs


class RecordedGraph(GraphProgram):
    """A device graph of the traced and rewritten module."""

    def __init__(self, device: Device, bound: BoundGraph, example: Tensors, main: Callable[..., Tensors] | None = None):
        super().__init__(bound, main)
        self._device, run, arguments = device, self.main, bound.arguments(example)
        if not bound.is_block:
            inputs = InputBuffers(arguments, bound.invariant_count)
            self._replay = _Replayer(device, lambda given: run(*bound.constants, *given), inputs)
            return
        buffers = bound.graph.shared.get("buffers", lambda: None)()
        if buffers is None:  # an HPU graph can only return tensors that it has made itself
            buffers = _BlockBuffers(
                arguments, run(*bound.constants, *arguments) if device.placement.has_addresses else ()
            )
            bound.graph.shared["buffers"] = weakref.ref(buffers)
        self._buffers = buffers
        self._replay = _Replayer(device, lambda given: buffers.keep(run(*bound.constants, *given)), buffers.inputs)

    def __call__(self, inputs: Tensors) -> Tensors:
        self._device.recorder.wait_for_last_replay()
        outputs = self.bound.copies(self._replay(self.bound.arguments(on_device(self._device, inputs))))
        self._device.flush()
        return outputs

    def run_unrecorded(self, inputs: Tensors) -> Tensors:
        return self.main(*self.bound.constants, *self.bound.arguments(on_device(self._device, inputs)))

    def refresh(self) -> None:
        self._device.recorder.wait_for_last_replay()
        super().refresh()

    def close(self) -> None:
        replay = self._replay
        super().close()
        replay.close()


class RecordedModule(Program):
    """A device graph of the module as it is. It needs no trace, and reads the module's own weights."""

    fingerprint, follows_weights = "plain", True

    def __init__(self, specialization: Specialization, example: Tensors) -> None:
        self._device, self._specialization = (device := specialization.device), specialization
        self._weights = [weight.detach() for weight in specialization.weights.tensors()]  # the graph has only addresses

        def run(inputs: Tensors) -> Tensors:
            with _NoHostReads(device.weight_device.type):
                return specialization(inputs)

        invariants = 0 if specialization.invariants.are_compared else len(specialization.invariants.indices)
        self._replay = _Replayer(device, run, InputBuffers(example, invariants))

    def __call__(self, inputs: Tensors) -> Tensors:
        self._device.recorder.wait_for_last_replay()
        outputs = [output.clone() for output in self._replay(on_device(self._device, inputs))]
        self._device.flush()
        return outputs

    def run_unrecorded(self, inputs: Tensors) -> Tensors:
        return self._specialization(inputs)

    def close(self) -> None:
        self._replay.close()
        super().close()


class DeviceGraphBackend:
    """`cuda`, `xpu` and `hpu` record the rewritten graph. With `:plain`, they record the module as it is."""

    def __init__(self, device: Device, variant: str = "") -> None:
        self.name = f"{device.kind}:{variant}" if variant else device.kind
        self._device, self._is_plain = device, variant == "plain"

    def build(self, specialization: Specialization, example: Tensors) -> Program:
        if not suits_recording(specialization, example):
            bound = specialization.lower(example, self._device.passes("interpreted"), copies_weights=False)
            return UnrecordedGraph(self._device, bound)
        example = on_device(self._device, example)
        if self._is_plain:
            return RecordedModule(specialization, example)
        bound = specialization.lower(example, self._device.passes("recorded"), copies_weights=False)
        return RecordedGraph(self._device, bound, example)

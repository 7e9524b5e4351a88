"""A stage recorded as a CUDA, XPU or HPU graph, and replayed over buffers of its own."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from sdgraph.runtime.core import aside
from sdgraph.runtime.core.device import Device
from sdgraph.runtime.core.lowering import Lowered
from sdgraph.runtime.core.program import Program
from sdgraph.runtime.core.stage import Stage
from sdgraph.runtime.graph.structure import Tensors

_HOST_READS = frozenset(
    {"item", "tolist", "numpy", "cpu", "equal", "allclose", "is_nonzero"}
    | {"__bool__", "__int__", "__float__", "__index__", "__array__"}
)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Another graph's destructor would cut a capture short."""
    collecting = gc.isenabled()
    gc.disable()
    try:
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
    """Owns a graph's input buffers. The first `held` are written only when they are given other tensors."""

    def __init__(self, device: Device, run: Callable[[Tensors], Tensors], example: Tensors, held: int) -> None:
        self._device, self._held = device, held
        self._buffers = buffers = [tensor.clone() for tensor in example]
        self._loaded: Tensors = ()
        if aside.is_aside():
            run(buffers)  # whatever compiles at its first run does so here, and not in a caller's time
            device.synchronize()
        self._recording = device.in_turn(lambda: device.recorder.record(lambda: run(buffers)))

    def __call__(self, arguments: Tensors) -> Tensors:
        loaded, self._loaded = self._loaded, ()
        for position, (buffer, argument) in enumerate(zip(self._buffers, arguments, strict=True)):
            if position >= len(loaded) or argument is not loaded[position]:
                buffer.copy_(argument)
        self._loaded = arguments[: self._held]
        self._recording.replay()
        return self._recording.outputs

    def close(self) -> None:
        self._buffers, self._loaded = [], ()
        self._recording.close()


def on_device(device: Device, inputs: Tensors) -> list[Tensor]:
    """A graph can't read host memory, and would freeze a host scalar."""
    kind = device.home.type
    return [tensor if tensor.device.type == kind else device.upload(tensor) for tensor in inputs]


class LoweredGraph:
    """The rewritten stage. `main` stands in for its main graph, such as a compiled copy of it."""

    follows_weights = True

    def __init__(
        self, device: Device, lowered: Lowered, example: Tensors, main: Callable[..., Tensors] | None = None
    ) -> None:
        self._device, self._lowered = device, lowered
        self._main = run = main or lowered.main.forward
        arguments = lowered.arguments(on_device(device, example))
        self._replay = _Replayer(device, lambda given: run(*lowered.constants, *given), arguments, lowered.held_values)
        self.fingerprint = lowered.fingerprint
        self.facts: dict[str, object] = dict(lowered.facts)

    def __call__(self, inputs: Tensors) -> Tensors:
        outputs = self._replay(self._lowered.arguments(on_device(self._device, inputs)))
        owned = self._lowered.copies(outputs)
        self._device.flush()
        return owned

    def run_unrecorded(self, inputs: Tensors) -> Tensors:
        return self._main(*self._lowered.constants, *self._lowered.arguments(on_device(self._device, inputs)))

    def refresh(self) -> None:
        self._lowered.refresh()

    def close(self) -> None:
        del self._lowered, self._main
        self._replay.close()


class PlainGraph:
    """The untouched stage. It needs no trace."""

    fingerprint, follows_weights = "plain", True

    def __init__(self, stage: Stage, example: Tensors) -> None:
        self._device = device = stage.device
        self.run_unrecorded = stage
        self._weights = [weight.detach() for weight in stage.weights.tensors()]  # the graph holds only their addresses

        def run(inputs: Tensors) -> Tensors:
            with _NoHostReads(device.home.type):
                return stage(inputs)

        self._replay = _Replayer(device, run, on_device(device, example), stage.held)

    def __call__(self, inputs: Tensors) -> Tensors:
        owned = [output.clone() for output in self._replay(on_device(self._device, inputs))]
        self._device.flush()
        return owned

    def refresh(self) -> None:
        """The graph reads the module's own weights."""

    def close(self) -> None:
        self._replay.close()
        self._weights = []


class DeviceGraphBackend:
    def __init__(self, device: Device, variant: str = "") -> None:
        self.name = f"{device.kind}:{variant}" if variant else device.kind
        self._device, self._is_plain = device, variant == "plain"

    def build(self, stage: Stage, example: Tensors) -> Program:
        if self._is_plain:
            return PlainGraph(stage, example)
        example = on_device(self._device, example)
        return LoweredGraph(
            self._device, stage.lower(example, self._device.recorded_passes(), copies_weights=False), example
        )

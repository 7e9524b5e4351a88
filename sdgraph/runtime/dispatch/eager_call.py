"""The untouched module's answer to one call, which programs are checked against."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext

import torch
from torch import Tensor

from sdgraph.diagnosis.matcher import is_out_of_memory
from sdgraph.runtime.core import verify
from sdgraph.runtime.core.call import Call
from sdgraph.runtime.core.stage import Stage
from sdgraph.runtime.graph import structure
from sdgraph.runtime.graph.edits import Editor, SideEffectError
from sdgraph.runtime.graph.structure import Tensors
from sdgraph.runtime.weights.outside_world import OutsideWorld


class EagerCall:
    """It runs on a clone, and at most once, however many rungs are tried."""

    def __init__(self, stage: Stage, inputs: Tensors) -> None:
        self._stage, self.inputs = stage, inputs
        self.outputs: list[Tensor] | None = None
        self.outline: structure.Outline | None = None
        self.failure: Exception | None = None
        self.has_set_up = False  # stock code added to its module, as transformers does with its hooks
        self.moved_generator = False  # another thread may have done that

    def expected(self) -> list[Tensor] | None:
        """Return None if there is no memory to run eagerly."""
        if self.outputs is None and not (self.failure and is_out_of_memory(self.failure)):
            try:
                self._run()
            except (SideEffectError, structure.OpaqueValueError):
                raise
            except Exception as error:
                self.failure = error
                if not is_out_of_memory(error):
                    raise
                error.__traceback__ = None  # its frames hold the tensors that did fit
        return self.outputs

    def copy(self, stage: Stage) -> EagerCall:
        """One that shares no tensor with the caller."""
        assert self.outputs is not None
        other = EagerCall(stage, [tensor.detach().clone() for tensor in self.inputs])
        other.outputs, other.outline = [tensor.detach().clone() for tensor in self.outputs], self.outline
        return other

    def _run(self) -> None:
        stage, on_host = self._stage, self._stage.device.weights_on_host
        with torch.no_grad():
            outputs = stage.call_plain([tensor.cpu() if on_host else tensor for tensor in self.inputs], on_host)
        stage.device.synchronize()
        self.outputs, self.outline = outputs, stage.result


class WatchedCall(EagerCall):
    """The caller's own call, on the caller's own objects. It raises if that does what a replay wouldn't."""

    def __init__(self, stage: Stage, call: Call) -> None:
        super().__init__(stage, call.inputs)
        self._call = call
        self._finding: Exception | None = None

    def expected(self) -> list[Tensor] | None:
        if self._finding:
            raise self._finding
        try:
            return super().expected()
        except (SideEffectError, structure.OpaqueValueError) as error:
            self._finding = error
            raise

    def _run(self) -> None:
        call, device = self._call, self._stage.device
        scan, editor = call.source.watch.scan, Editor((call.args, call.kwargs))
        hidden, random_state = [read() for _, read in scan.hidden], device.random_state()
        place = "cpu" if device.weights_on_host else None  # a copy on a lazy device would be compiled
        before = [(tensor.to(place, copy=True), _marks(tensor)) for tensor in call.inputs]
        with OutsideWorld(scan.native_objects) if self._stage.identity is None else nullcontext() as world:
            result = call.run(device.weights_on_host)
        try:
            device.synchronize()
        except Exception:
            call.results.clear()  # a lazy device's late error
            raise
        self.moved_generator = not torch.equal(random_state, device.random_state())
        for effect in self._effects_on_source():
            raise effect
        for (row, read), state in zip(scan.hidden, hidden, strict=True):
            if read() != state:
                raise SideEffectError(f"uses {scan.name(row)}, which has a state of its own")
        if world and world.finding:  # the first call may only be loading or announcing something
            raise SideEffectError(world.finding, may_settle=True)
        call.source.watch.environment |= world.environment if world else {}
        names = [name for name, leaf in structure.leaves(call.outline) if leaf[0] == "tensor"]
        for name, tensor, (copy, marks) in zip(names, call.inputs, before, strict=True):
            if _marks(tensor) != marks or not verify.are_identical([copy], [tensor]):
                raise SideEffectError(f"writes to {name} in place")
        edits, outputs = editor.edits(), list[Tensor]()
        editor.require_repeatable(result, edits)
        self.outline = structure.flatten((result, edits), outputs)
        self.outputs = outputs

    def _effects_on_source(self) -> Iterator[SideEffectError]:
        source, binding = self._call.source, self._stage.binding
        change = source.watch.poll(thorough=True)
        if change.structure and change.structure.fills_a_gap and self._stage.identity:
            self.has_set_up = True  # a trace will show whether it goes on doing that
        elif change.structure:
            yield SideEffectError(f"changes {change.structure.name}", may_settle=change.structure.fills_a_gap)
        if change.written:
            yield SideEffectError(f"writes to {change.written} in place")
        scan = source.watch.scan
        for place in sorted(source.watch.varying - binding.free):  # the next trace takes it as an input
            yield SideEffectError(f"changes {scan.name(scan.number_rows[place])}", may_settle=True)


def _marks(tensor: Tensor) -> object:
    """A write that leaves these values as they are might change others."""
    return tensor.shape, None if tensor.is_inference() else tensor._version

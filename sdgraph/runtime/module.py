"""A wrapped module or function, with the state that all of its input shapes share."""

import contextlib
import os
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from sdgraph.reporting.phases import Phases

from .device import Device
from .guards.changes import ChangeDetector
from .siblings import BlockRegistry, SharedBuild
from .signature import Call, EditRecorder, containers_in, restore_outcome, unflatten, with_aliases
from .weights.store import WeightStore

_MOST_FREQUENT_WRITES, _CALLS_IN_A_STEP = 2, 2


@dataclass(frozen=True)
class WrapOptions:
    """What a pipeline knows about a module that it wraps."""

    # Loop-invariant arguments, such as a prompt, stay the same for many calls. What depends only on them runs once.
    invariant_args: int = 0  # this many leading arguments, which count as unchanged while they are the same objects
    invariant_keywords: Collection[str] = ()  # or these keyword arguments, whose values are compared on every call
    prepacks: bool = True  # False for a module that runs too seldom to pay for a second copy of its weights
    is_private: bool = False  # only sdgraph can reach its weights, and every write to them moves a version counter
    # Makes the inputs on which programs are checked, from a call's arguments. It returns CPU arguments of the same
    # shapes: first the ones to compare on, then variants of those that each differ in one tensor.
    check_inputs: Callable[..., list[tuple[Any, ...]]] | None = None
    # Whether the weights get other storage between calls, as with offloading. They are then inputs of the graph.
    weights_move: Callable[[], bool] = bool  # `bool()` is False
    streams_blocks: Callable[[], bool] = bool  # a block's weights are on the device only while it runs
    device_name: str | None = None  # for `attach`: where the network runs, if not on the runner's device
    registry: BlockRegistry | None = None  # given for a block, and not for a stage
    path: str = ""  # a block's name in its stage, such as "transformer_blocks.3"
    blocks_of: nn.Module | None = None  # the stage always runs as Python, and this module's blocks are captured
    before_block: Callable[[], object] | None = None  # called before each block runs; it may raise
    callables: Sequence[Any] = ()  # every call has these among its arguments (see variants.py)


class _Nesting(threading.local):
    depth = 0  # the wrapped modules whose own code this thread is running


nesting = _Nesting()
_NOTHING = contextlib.nullcontext()


@contextlib.contextmanager
def running_module_code() -> Iterator[None]:
    """A wrapped module that is called inside this block runs unwrapped, as a part of the outer module."""
    nesting.depth += 1
    try:
        yield
    finally:
        nesting.depth -= 1


class WrappedModule:
    def __init__(
        self, target: Any, name: str, options: WrapOptions, device: Device, store: WeightStore, phases: Phases
    ) -> None:
        self.target, self.name, self.options, self.device = target, name, options, device
        self.store, self.phases = store, phases
        owner = getattr(target, "__self__", target)
        self.owner = owner if isinstance(owner, nn.Module) else None  # None for a function
        self.block_class = type(self.owner).__name__ if options.registry else ""  # "" for a stage
        is_block = options.registry is not None
        self.changes = ChangeDetector(target, store, options.is_private, is_block, options.callables)
        self.has_moved_weights = False  # they were replaced before each of several calls, by a hook that isn't known
        # For a block on a CPU whose weights get other values on most calls, as with ComfyUI's hook LoRAs. Prepacking
        # those weights and checking int16 products would take longer than the block itself, so neither is done.
        self.is_rewritten_often = False
        self._calls_since_write = self._frequent_writes = 0
        self._host_copies: tuple[object, list[Tensor]] | None = None  # with the weights' versions when they were copied

    @property
    def tensors(self) -> list[Tensor]:
        """The module's parameters, buffers and other tensors, in the order of its snapshot."""
        return self.changes.snapshot.tensors

    def note_replay_of_block(self, follows_a_write: bool) -> None:
        self._calls_since_write += 1
        if follows_a_write and self.device.is_host:
            self._frequent_writes = self._frequent_writes + 1 if self._calls_since_write <= _CALLS_IN_A_STEP else 0
            self._calls_since_write, self.is_rewritten_often = 0, self._frequent_writes >= _MOST_FREQUENT_WRITES

    def assume_steady_weights(self) -> None:
        self.has_moved_weights, self.is_rewritten_often, self._frequent_writes = False, False, 0

    def input_weights(self) -> list[Tensor]:
        return [slot.holder[slot.key] for slot in self.changes.snapshot.input_weights]

    def symbolic_scalars(self, call: Call) -> set[int]:
        """The indices into `call.scalars` of the floats that a new graph should take as inputs."""
        snapshot, arguments = self.changes.snapshot, range(len(self.changes.state.scalars), len(call.scalars))
        return snapshot.strengths | snapshot.layer_numbers | self.changes.varying | set(arguments)

    def shared_build(self, call: Call) -> SharedBuild | None:
        """For a block, what it shares with its siblings on such a call."""
        if (registry := self.options.registry) is None:
            return None
        state, symbolic = self.changes.state, self.symbolic_scalars(call)
        fixed = repr([None if index in symbolic else value for index, value in enumerate(call.scalars)])
        forms = tuple(
            (len(shape), dtype, device, kind) for shape, dtype, device, _, kind in call.layouts[: call.argument_count]
        )
        key = (state.structure, fixed, forms, call.layouts[call.argument_count :], *call.key[1:])
        shared = registry.shared_build(key, call.layouts, state.identities)
        if any(os.environ.get(name) != value for name, value in (shared.siblings.environment or {}).items()):
            del registry.siblings[key]
            return self.shared_build(call)
        return shared

    def traced_tensors(self) -> list[Tensor]:
        """The tensors that a trace's weight inputs stand for."""
        return self.tensors_on_host() if self.device.placement.weights_on_host else self.tensors

    def forget(self) -> None:
        """Drop every reference to the module's tensors. The caller must have closed the module's programs."""
        self._host_copies = None
        self.changes.forget()

    def run(self, call: Call, on_host: bool, inside: contextlib.AbstractContextManager[None] = _NOTHING) -> Any:
        """Run the user's code on the user's own objects. If it has already run for this call, return that result."""
        if not call.results:
            with running_module_code(), self._weights_moved_to_host() if on_host else self.device.eager_kernels():
                must_copy = on_host and not all(tensor.is_cpu for tensor in call.inputs)
                with inside:
                    result = self._run_on_host_copies(call) if must_copy else self.target(*call.args, **call.kwargs)
                call.results.append(result)
        return call.results[0]

    def _run_on_host_copies(self, call: Call) -> Any:
        copies = with_aliases([tensor.cpu() for tensor in call.inputs], call.aliases)
        masked = call.masked.value_of if call.masked else None
        args, kwargs = arguments = unflatten(call.spec, iter(copies), iter(call.non_tensors.floats), masked)
        recorder, outputs = EditRecorder(containers_in(arguments)), list[Tensor]()
        spec = recorder.flatten_outcome(self.target(*args, **kwargs), outputs)
        result = restore_outcome(spec, map(self.device.upload, outputs), call)
        for original, copy in zip(call.inputs, copies, strict=True):
            if copy is not original and not copy.is_inference() and copy._version:  # the module wrote to its input
                original.copy_(copy)
        return result

    def _weights_moved_to_host(self) -> contextlib.AbstractContextManager[None]:
        pairs = zip(self.tensors, self.tensors_on_host(), strict=True)
        stand_ins = {id(weight): copy for weight, copy in pairs if copy is not weight}
        return self.changes.snapshot.replacing(stand_ins) if stand_ins else contextlib.nullcontext()

    def tensors_on_host(self) -> list[Tensor]:
        versions = [(weight.key, weight.version) for weight in self.changes.state.weights]
        if self._host_copies is None or self._host_copies[0] != versions:
            self._host_copies = None  # so that the old copies are freed first
            self._host_copies = versions, [t if t.is_cpu else stand_in_for(t, t.detach().cpu()) for t in self.tensors]
        return self._host_copies[1]


def stand_in_for(weight: Tensor, tensor: Tensor) -> Tensor:
    """Give `tensor` the class and the attributes of `weight`."""
    stand_in = nn.Parameter(tensor, requires_grad=False) if isinstance(weight, nn.Parameter) else tensor
    vars(stand_in).update(vars(weight))
    return stand_in

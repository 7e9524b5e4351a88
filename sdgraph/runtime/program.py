"""What a backend builds: a program, which maps a flat list of input tensors to a flat list of output tensors."""

import functools
import operator
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn

from sdgraph._float32 import HALF_TYPES

from . import background
from .guards.subclasses import as_plain, is_plain_tensor
from .lowering import LoweredGraph
from .module import WrappedModule
from .passes.hoist import VIEWS
from .passes.nodes import aten, calls, info
from .passes.plan import ConstantKey
from .signature import ScalarBinding, Tensors
from .weights.weight import Weight, poll_weights

_VERSION = operator.attrgetter("version")


@contextmanager
def graph_mode() -> Iterator[None]:
    """Programs are built and run under this. Inference tensors would break lazy devices; a trace has its own casts."""
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
        yield


class Program:
    fingerprint = ""  # names the code that it runs, so that the disk cache can remember its check; "" for unknown
    facts: dict[str, Any] = {}  # for the report
    captured_share = 1.0  # of its multiplications, those that run on its backend
    follows_weights = False  # `refresh` can't miss a change of weights, so the program needs no new check after one

    def __call__(self, inputs: Tensors) -> Tensors:
        """Return tensors that the caller owns, without waiting for the device."""
        raise NotImplementedError

    def run_unrecorded(self, inputs: Tensors) -> Tensors | None:
        """A device graph launches its kernels one by one here, for a comparison. Other programs return None."""
        return None

    def refresh(self) -> None:
        """The weights' values have changed. Their addresses have not."""

    def close(self) -> None:
        vars(self).clear()


class PluginProgram(Program):
    """Adapts the program of a plug-in, which imports nothing from sdgraph and may lack the optional attributes."""

    def __init__(self, program: Any) -> None:
        self._program = program
        for name in ("fingerprint", "facts", "follows_weights", "run_unrecorded", "refresh", "close"):
            setattr(self, name, getattr(program, name, getattr(self, name)))

    def __call__(self, inputs: Tensors) -> Tensors:
        return self._program(inputs)


def as_program(built: Any) -> Program:
    return built if isinstance(built, Program) else PluginProgram(built)


class WeightSet:
    """The weights that one program reads, and the versions of them that it has seen."""

    def __init__(self, module: WrappedModule) -> None:
        self.module = module
        self.weights = list(module.changes.state.weights)  # by their index in the trace; `include` adds more
        self.seen_versions = self.versions()
        self.pinned: tuple[list[Tensor], list[Tensor]] | None = (
            None  # while set, `tensors` and `originals` return these
        )
        self._literals: dict[int, Weight] = {}
        self._salt = uuid.uuid4().hex  # literals are numbered per trace, so two traces must not share their keys

    def versions(self) -> list[int]:
        return list(map(_VERSION, self.weights))

    @property
    def have_changed(self) -> bool:
        return self.seen_versions != self.versions()

    def tensors(self) -> list[Tensor]:
        return self.pinned[0] if self.pinned else self.module.traced_tensors()

    def originals(self) -> list[Tensor]:
        return self.pinned[1] if self.pinned else self.module.tensors

    def include(self, index: int, literal: Tensor) -> None:
        """Watch a literal that the module's code did not make itself, and that someone could therefore write to."""
        weight = self._literals[index] = self.module.changes.include(literal)
        self.weights, self.seen_versions = [*self.weights, weight], [*self.seen_versions, weight.version]

    def behind(self, placeholder: fx.Node) -> Weight | None:
        meta = placeholder.meta
        return self.weights[meta["weight"]] if "weight" in meta else self._literals.get(meta.get("literal", -1))

    def store_key(self, key: ConstantKey) -> tuple[Any, ...]:
        """Name a constant in the weight store, by its recipe and by the weights that this set gives to the recipe."""
        names = [
            (self.weights[leaf.meta["weight"]].key, leaf.meta["weight"] == self.sentinel)
            if "weight" in leaf.meta
            else (self._salt, leaf.meta["literal"])
            for leaf in key.leaves
        ]
        return (key.recipe, *names)

    @functools.cached_property
    def sentinel(self) -> int | None:
        """The index of the smallest floating-point parameter.

        Programs refer to a clone of that parameter, so `module.to(...)` frees its storage. That fires a weakref
        callback in `Weight`, which has the programs closed, and so frees the other old weights.
        """
        sizes = {
            index: tensor.numel()
            for index, tensor in enumerate(self.tensors())
            if isinstance(tensor, nn.Parameter) and is_plain_tensor(tensor) and tensor.is_floating_point()
        }
        return min(filter(sizes.get, sizes), key=sizes.__getitem__, default=None)


class BoundGraph:
    """A lowered graph, bound to one module's weights. Run it as `own(main(*constants, *arguments(inputs)), ...)`."""

    def __init__(self, graph: LoweredGraph, weights: WeightSet, scalars: ScalarBinding) -> None:
        self.graph, self.main, self._weights, self._scalars = graph, graph.main, weights, scalars
        self._device, self._placement = weights.module.device, weights.module.device.placement
        self.is_block = weights.module.options.registry is not None
        self._stored = {
            node: weights.module.store.constant(
                weights.store_key(key),
                list(filter(None, map(weights.behind, key.leaves))),
                0 if node.op == "placeholder" else info(node).nbytes,
            )
            for node, key in graph.constants.items()
        }
        self.refresh()
        # A write to a sentinel that isn't watched would go unnoticed, so its clone is updated before every call.
        self._unwatched_clones = [
            constant
            for node, constant in zip(graph.constants, self.constants, strict=True)
            if node.meta.get("weight", -1) == weights.sentinel
            and not (weights.module.options.is_private or weights.weights[node.meta["weight"]].is_watched)
        ]

    def refresh(self) -> None:
        """Compute again the constants whose weights have changed."""
        constants = []
        for node, stored in self._stored.items():
            constants.append(stored.value(functools.partial(self._compute, node)))
            if background.is_background_thread():  # the caller may write to a weight now, and undo that unseen
                poll_weights(stored.weights)
        self.constants, self._constant_storages = constants, set(map(self._storage, constants))
        self._invariant_inputs: Tensors | None = None
        self._invariant_values: Tensors = ()

    def arguments(self, inputs: Tensors) -> list[Tensor]:
        """Return main's arguments after the constants. The prologue runs only if the loop-invariant inputs changed."""
        for clone in self._unwatched_clones:
            clone.copy_(self._weights.tensors()[self._weights.sentinel or 0])
        if not self.graph.invariants.indices:
            return [*self._uploaded(inputs), *self._scalars.graph_inputs()]
        invariants, others = self._split(inputs)
        are_compared, before = self.graph.invariants.are_compared, self._invariant_inputs
        is_same: Callable[[Tensor, Tensor], bool] = torch.equal if are_compared else lambda new, old: new is old
        if invariants and (before is None or not all(map(is_same, invariants, before))):
            self._invariant_inputs, invariants = None, [t.clone() if are_compared else t for t in invariants]
            self._invariant_values = self.graph.prologue.forward(*self.constants, *self._uploaded(invariants))
            self._invariant_inputs = invariants
            self._device.launch(self._invariant_values)
        return [*self._invariant_values, *self._uploaded(others), *self._scalars.graph_inputs()]

    @property
    def invariant_count(self) -> int:
        """How many leading `arguments` stay the same objects until the loop-invariant inputs change."""
        return len(self._invariant_values)

    def own(self, outputs: Tensors, arguments: Tensors) -> list[Tensor]:
        """Give each output its own memory, and the strides that eager gives it."""
        if not self._placement.has_addresses:
            return self.copies(outputs)
        taken, owned = {tensor.untyped_storage()._cdata for tensor in arguments}, []
        for output, strides in zip(outputs, self.graph.output_strides, strict=True):
            storage = output.untyped_storage()._cdata
            is_shared = storage in taken or storage in self._constant_storages
            owned.append(copy_with_strides(output, strides) if is_shared or output.stride() != strides else output)
            taken.add(storage)
        return owned

    def copies(self, outputs: Tensors) -> list[Tensor]:
        if not self._placement.has_addresses:
            return [output.clone() for output in outputs]  # a lazy graph can't write into a view, and clones for free
        return list(map(copy_with_strides, outputs, self.graph.output_strides))

    def run_without_rounded_constants(self, inputs: Tensors) -> Tensors:
        """For the check in float32: run both graphs, after computing again each constant that was rounded to half."""
        pairs = zip(self.graph.constants, self.constants, strict=True)
        constants = [value if _is_unrounded(node) else self._compute(node) for node, value in pairs]
        invariants, others = self._split(inputs)
        values = self.graph.prologue.forward(*constants, *invariants)
        return self.main.forward(*constants, *values, *others, *self._scalars.graph_inputs())

    def _compute(self, node: fx.Node) -> Tensor:
        background.stop_if_abandoned()
        weights, sentinel = self._weights.tensors(), self._weights.sentinel
        value = _evaluate(node, weights, self.graph.literals)
        if not (self._placement.has_addresses or self._placement.weights_on_host):
            # A lazy graph follows the very tensor that it was given. So a weight must stay the same object.
            return value if "weight" in node.meta else value.clone(memory_format=torch.contiguous_format)
        if sentinel is not None and not value.is_mkldnn and _storage_id(value) == _storage_id(weights[sentinel]):
            cloned = [*weights[:sentinel], weights[sentinel].clone(), *weights[sentinel + 1 :]]
            value = _evaluate(node, cloned, self.graph.literals)
        value = value.detach()
        if not value.is_mkldnn and 0 in value.stride():
            value = value.contiguous()  # an expanded tensor can't be refreshed in place
        return self._device.upload(value) if self._placement.weights_on_host else value

    def _split(self, inputs: Tensors) -> tuple[list[Tensor], list[Tensor]]:
        indices = self.graph.invariants.indices
        return [inputs[index] for index in indices], [t for index, t in enumerate(inputs) if index not in indices]

    def _storage(self, tensor: Tensor) -> int:
        return _storage_id(tensor) if self._placement.has_addresses and not tensor.is_mkldnn else 0

    def _uploaded(self, inputs: Tensors) -> Tensors:
        return [self._device.upload(tensor) for tensor in inputs] if self._placement.traces_on_host else inputs


class GraphProgram(Program):
    """Runs a bound graph from Python. `main` can stand in for its main graph, as a compiled copy of that does."""

    follows_weights = True

    def __init__(self, bound: BoundGraph, main: Callable[..., Tensors] | None = None) -> None:
        self.bound, self.main = bound, main or bound.main.forward
        self.fingerprint, self.facts = bound.graph.fingerprint, dict(bound.graph.facts)

    def __call__(self, inputs: Tensors) -> Tensors:
        arguments = self.bound.arguments(inputs)
        return self.bound.own(self.main(*self.bound.constants, *arguments), arguments)

    def refresh(self) -> None:
        self.bound.refresh()


class InputBuffers:
    """The tensors at fixed addresses from which a recorded program reads its arguments."""

    def __init__(self, example: Tensors, invariant_count: int) -> None:
        self.buffers, self._invariant_count = [tensor.clone() for tensor in example], invariant_count
        self._loaded: Tensors = ()

    def load(self, arguments: Tensors) -> None:
        """Copy the arguments in. The leading, loop-invariant ones are skipped while they are the same objects."""
        loaded, self._loaded = self._loaded, ()  # after Ctrl-C in the loop, everything is copied again
        for index, (buffer, argument) in enumerate(zip(self.buffers, arguments, strict=True)):
            if index >= len(loaded) or argument is not loaded[index]:
                buffer.copy_(argument)
        self._loaded = arguments[: self._invariant_count]


def copy_with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    if tensor.stride() == strides or 0 in strides:
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _evaluate(result: fx.Node, weights: list[Tensor], literals: list[Tensor]) -> Any:
    """This doesn't recurse, since a mask that is filled row by row is a very long chain of nodes."""
    known, pending = dict[fx.Node, Any](), [result]
    while pending:
        if (node := pending.pop()).op == "placeholder":
            is_weight = "weight" in node.meta
            known[node] = as_plain(weights[node.meta["weight"]]) if is_weight else literals[node.meta["literal"]]
        elif missing := [operand for operand in node.all_input_nodes if operand not in known]:
            pending += [node, *missing]
        elif node not in known:
            args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
            known[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    return known[result]


def _is_unrounded(node: fx.Node) -> bool:
    is_wide = info(node).dtype not in HALF_TYPES
    return _only_moves_weights(node) or (is_wide and all(map(_only_moves_weights, node.all_input_nodes)))


def _only_moves_weights(node: fx.Node) -> bool:
    moves = calls(node, *VIEWS, aten.cat.default, aten.contiguous.default)
    return node.op == "placeholder" or (moves and all(map(_only_moves_weights, node.all_input_nodes)))

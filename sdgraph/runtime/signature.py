"""A call's signature: what decides whether an existing graph can answer it.

Arguments and results are flattened, as torch's pytree does, into a list of tensors and a hashable tree spec. Float
arguments are left out of the tree spec, so that a new guidance scale or LoRA strength needs no new graph.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from itertools import repeat
from operator import is_
from typing import Any

import torch
from torch import Tensor

from .guards.scalars import ScalarUse, SymbolicFloat, evaluate, indices_in
from .guards.subclasses import Form, as_plain, is_plain_tensor, is_strided, is_wrapper
from .guards.unread import Unread, report_read

# ("tensor",), ("number",), ("value", type, repr, value), or a container's (kind, type, keys, children).
# Arguments may also have ("callable", index) and ("unread", path, ...); see arguments.py.
TreeSpec = tuple[Any, ...]
Tensors = Sequence[Tensor]
# What a call did to the containers among its arguments: each changed container's index, and its new (key, item)
# pairs. A key without an item has kept the item that it had.
Edits = list[tuple[int, list[tuple[Any, ...]]]]

JSON_VALUES = (type(None), bool, int, float, str)
_PLAIN_VALUES = (*JSON_VALUES, bytes, complex, enum.Enum, torch.dtype, torch.device, torch.memory_format, range)
TRANSFORMERS_CACHES = "transformers.cache_utils"
_KEYS = (str, tuple, *_PLAIN_VALUES)
_STRENGTHS = ("scale", "conditioning_scale")  # people write these floats as the ints 0 and 1, too
_NONE: TreeSpec = ("value", type(None), "None", None)
_BUFFER_MARKS = ("_is_buffer", "persistent", "_is_hf_initialized")  # a buffer loses these when it is first moved
_NO_FLOATS: Iterator[Any] = iter(())
_MASKED = ("callable", "unread")


class OpaqueValueError(TypeError):
    """An argument or result is an object that may hold anything, so no graph can be keyed on it."""

    def __init__(self, message: str, kind: type = object) -> None:
        super().__init__(message)
        self.kind = kind


class SideEffectError(RuntimeError):
    """A call does something that a replay wouldn't. `may_settle` says that later calls may not do it again."""

    def __init__(self, effect: str, may_settle: bool = False) -> None:
        super().__init__(f"the call {effect}")
        self.may_settle = may_settle


class ArgumentWriteError(SideEffectError):
    """The call writes to the input tensors with these indices. The program of a block can repeat that."""

    def __init__(self, name: str, indices: list[int]) -> None:
        super().__init__(f"writes to {name} in place")
        self.indices = indices


class Leaf:
    """Takes the place of a value among a call's arguments, and is flattened to the given tree spec."""

    __slots__ = ("spec",)

    def __init__(self, spec: TreeSpec) -> None:
        self.spec = spec


@dataclasses.dataclass
class MaskedArguments:
    """A copy of a call's arguments, with a `Leaf` for each callable and each unread option."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    callables: list[Any] = dataclasses.field(default_factory=list)
    unread: dict[str, Any] = dataclasses.field(default_factory=dict)  # by their paths
    originals: dict[int, Any] = dataclasses.field(default_factory=dict)  # the caller's containers, by their copies' ids

    def value_of(self, leaf: TreeSpec) -> Any:
        return self.callables[leaf[1]] if leaf[0] == "callable" else self.unread[leaf[1]]


@dataclasses.dataclass
class NonTensors:
    """The floats among a call's arguments, and the containers that the call could write to."""

    floats: list[Any] = dataclasses.field(default_factory=list)
    containers: list[Any] = dataclasses.field(default_factory=list)
    are_arguments: bool = True  # False in a search for containers only, which passes over objects of other kinds


class Call:
    """One call of a wrapped module. Making it raises OpaqueValueError if an argument can't be part of a key."""

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        device_type: str,
        weights: Tensors = (),
        masked: MaskedArguments | None = None,
        written: Collection[int] = (),
    ) -> None:
        """`weights` are given if the module's weights are inputs of its graph. They come last in `inputs`.

        `written` has the indices of the inputs that the module is known to write to.
        """
        self.args, self.kwargs, self.inputs, self.non_tensors = args, kwargs, list[Tensor](), NonTensors()
        self.masked, found = masked, self.non_tensors
        self.spec = flatten((masked.args, masked.kwargs) if masked else (args, kwargs), self.inputs, found)
        if masked:
            found.containers = [masked.originals.get(id(container), container) for container in found.containers]
        self.argument_count = len(self.inputs)
        self.written = _with_own_memory(self.inputs, written) if written else ()
        self.weight_forms = tuple([_flatten_weight(weight, self.inputs) for weight in weights])
        self.autocast = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
        self.aliases = _aliases(self.inputs)  # code may ask whether two arguments are the same tensor
        self.layouts = tuple(map(_layout, self.inputs))
        aliases = (self.aliases, _aliases(self.non_tensors.containers))
        self.key: tuple[Any, ...] = (
            self.layouts,
            self.spec,
            self.weight_forms,
            aliases,
            self.autocast,
            _global_settings(),
        )
        self.key += (self.written,) if self.written else ()
        self.scalars: tuple[Any, ...] = ()  # the module's float attributes before the call, then the float arguments
        self.results: list[Any] = []  # holds the result once the user's code has run, so that it never runs twice


def flatten(value: Any, tensors: list[Tensor], non_tensors: NonTensors | None = None, name: Any = None) -> TreeSpec:
    """Append the value's tensors to `tensors`, and return its tree spec. Floats go to `non_tensors`, if given."""
    if type(value) is Leaf:
        return value.spec
    if type(value) is Unread:
        return _NONE if non_tensors else report_read(value)  # without `non_tensors`, it is in a call's result
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
        tensors.append(value)
        return ("tensor",)
    if value is None:
        return _NONE
    is_int_strength = name in _STRENGTHS and isinstance(value, int) and not isinstance(value, (bool, enum.Enum))
    if non_tensors and (isinstance(value, float) or is_int_strength):
        non_tensors.floats.append(value)
        return ("number",)
    kind = type(value := value.pinned() if type(value) is SymbolicFloat else value)
    is_container = kind in (tuple, list, dict)
    if not is_container and (isinstance(value, _PLAIN_VALUES) or _is_cache_class(value)):
        return ("value", kind, repr(value), value)  # the repr keeps 0.0 and -0.0 apart, and the type 1, 1.0 and True
    if isinstance(value, (tuple, list)):
        form, names, pairs = "sequence", (), [(name, item) for item in value]
    elif isinstance(value, dict) and all(map(isinstance, value, repeat(_KEYS))):
        form, names, pairs = "mapping", tuple(value), list(value.items())
    elif is_record_class(kind, is_argument=bool(non_tensors and non_tensors.are_arguments)):
        form, names, pairs = "record", tuple(fields := dict(_items_of(value))), list(fields.items())
    elif non_tensors and not non_tensors.are_arguments:
        return _NONE
    else:
        where = f"{name} is a {kind.__name__}, which" if isinstance(name, str) else f"a {kind.__name__}"
        raise OpaqueValueError(f"{where} is neither a tensor, a plain value nor a container of them", kind)
    if non_tensors and not isinstance(value, tuple):
        non_tensors.containers.append(value)
    return (form, kind, names, tuple([flatten(item, tensors, non_tensors, key) for key, item in pairs]))


def unflatten(
    spec: TreeSpec,
    tensors: Iterator[Tensor],
    floats: Iterator[Any] = _NO_FLOATS,
    masked: Callable[[TreeSpec], Any] | None = None,
) -> Any:
    """`masked` gives the value for the leaf of a callable or of an unread option."""
    if spec[0] in ("tensor", "number"):
        return next(tensors if spec[0] == "tensor" else floats)
    if masked and spec[0] in _MASKED:
        return masked(spec)
    form, kind, names, content = spec
    if form == "value":
        return content
    items = [unflatten(child, tensors, floats, masked) for child in content]
    if form == "sequence":
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    if form == "mapping":
        pairs = dict(zip(names, items, strict=True))
        if dataclasses.is_dataclass(kind):  # the output classes of diffusers and transformers
            return kind(**pairs)  # type: ignore[operator]
        mapping = kind()
        mapping.update(pairs)
        return mapping
    record = object.__new__(kind)
    for name, item in zip(names, items, strict=True):
        object.__setattr__(record, name, item)
    return record


def leaves(spec: TreeSpec, path: str = "") -> Iterator[tuple[str, TreeSpec]]:
    """Yield each tensor, float and plain value of a call's `(args, kwargs)`, under a name such as `options.scale`."""
    if spec[0] in ("tensor", "number", "value", *_MASKED):
        yield path.removeprefix("[1].").replace("[0]", "arguments", path.startswith("[0]")), spec
        return
    for index, child in enumerate(spec[3]):
        yield from leaves(child, f"{path}.{spec[2][index]}" if spec[2] else f"{path}[{index}]")


def leaf_names(spec: TreeSpec, kind: str) -> list[str]:
    return [name for name, leaf in leaves(spec) if leaf[0] == kind]


def describe_shapes(tensors: Tensors) -> str:
    return ", ".join("x".join(map(str, tensor.shape)) or "scalar" for tensor in tensors)


def with_aliases(tensors: list[Tensor], aliases: tuple[int, ...] | None) -> list[Tensor]:
    return tensors if aliases is None else [tensors[first] for first in aliases]


class EditRecorder:
    """Finds what a call does to the lists, dicts and dataclasses among its arguments. Make it before the call."""

    def __init__(self, containers: list[Any]) -> None:
        self._containers = containers
        self._before = list(map(_items_of, self._containers))

    def flatten_outcome(self, result: Any, outputs: list[Tensor]) -> TreeSpec:
        """Flatten the call's result together with its edits. `restore_outcome` undoes that."""
        edits: Edits = []
        for index, (before, container) in enumerate(zip(self._before, self._containers, strict=True)):
            after, kept = _items_of(container), [(key, id(item)) for key, item in before]
            if kept != (left := [(key, id(item)) for key, item in after]):
                # The real call may have stored the very object that was there, which would count as no edit.
                if replaced := [old for key, old in before if type(old) is Unread and (key, id(old)) not in left]:
                    report_read(*replaced)
                edits.append((index, [(key,) if (key, id(item)) in kept else (key, item) for key, item in after]))
        # A replay builds new containers, so it would make two of a container that is referred to twice.
        if edits and _aliases([*self._containers, *containers_in((result, edits))]):
            raise SideEffectError("edits its arguments, one of whose containers is kept in two places")
        return flatten((result, edits), outputs)


def restore_outcome(spec: TreeSpec, outputs: Iterator[Tensor], call: Call) -> Any:
    """Apply the recorded edits to this call's own containers, and return the call's result."""
    result, edits = unflatten(spec, outputs)
    for index, contents in edits:
        container = call.non_tensors.containers[index]
        old = dict(_items_of(container))
        pairs = [(key, item[0] if item else old[key]) for key, *item in contents]
        if isinstance(container, list):
            container[:] = [item for _, item in pairs]
        elif isinstance(container, dict):
            container.clear()
            for key, item in pairs:
                container[key] = item
        else:
            for name, item in pairs:
                object.__setattr__(container, name, item)
    return result


class ScalarBinding:
    """The values of `Call.scalars` that one program is valid for.

    A scalar whose index is in `symbolic` may change between calls, as long as the trace's guards hold. The other
    scalars are compiled into the graph, and a change of one needs a new capture.
    """

    def __init__(self, scalars: tuple[Any, ...], symbolic: set[int], upload: Callable[[Tensor], Tensor]) -> None:
        self.scalars, self.symbolic, self._upload = scalars, symbolic, upload
        self.uses: list[ScalarUse] = []  # one for each path through the code that gives this program's graph
        self.writes: list[tuple[int, Any]] = []  # the float attributes that the call changes, and their new values
        self._fixed = [(index, value) for index, value in enumerate(scalars) if index not in symbolic]
        self._inputs: list[float] = []
        self._input_tensor: Tensor | None = None

    def add(self, use: ScalarUse) -> None:
        self.uses.append(use)
        self._adopt(self.scalars, use)

    def bind(self, scalars: tuple[Any, ...]) -> bool:
        """Use these values from now on. Return False, and change nothing, if the program isn't valid for them."""
        if all(map(is_, scalars, self.scalars)):
            return True
        uses = self.uses if self._changed_fixed_scalar(scalars) is None else []
        use = next((use for use in uses if use.broken_guard(scalars) is None), None)
        return use is not None and self._adopt(scalars, use)

    def has_same_fixed_scalars(self, other: ScalarBinding) -> bool:
        return self.symbolic == other.symbolic and self._changed_fixed_scalar(other.scalars) is None

    def invalid_scalar(self, scalars: tuple[Any, ...]) -> int | None:
        """Return the index of a scalar that the program isn't valid for."""
        guard = self.uses[-1].broken_guard(scalars) if self.uses else None
        return indices_in(guard)[-1] if guard else self._changed_fixed_scalar(scalars)

    def graph_inputs(self) -> list[Tensor]:
        """The graph's last input, a vector of the symbolic values that it needs; or nothing if it needs none."""
        if self._input_tensor is None and self._inputs:
            self._input_tensor = self._upload(torch.tensor(self._inputs, dtype=torch.float32, device="cpu"))
        return [] if self._input_tensor is None else [self._input_tensor]

    def _changed_fixed_scalar(self, scalars: Sequence[Any]) -> int | None:
        return next((i for i, old in self._fixed if scalars[i] is not old and repr(scalars[i]) != repr(old)), None)

    def _adopt(self, scalars: tuple[Any, ...], use: ScalarUse) -> bool:
        try:
            inputs = [float(evaluate(expression, scalars)) for expression in use.inputs]
            written = [(index, evaluate(expression, scalars)) for index, expression in use.writes]
        except (ArithmeticError, TypeError):  # the eager call will raise this error
            return False
        self.scalars = (object(),) * len(scalars)  # after Ctrl-C below, no call may take the fast path of `bind`
        if inputs != self._inputs:
            self._input_tensor, self._inputs = None, inputs
        self.writes = [(index, new) for index, new in written if repr(new) != repr(scalars[index])]
        self.scalars = scalars
        return True


def is_record_class(kind: type, is_argument: bool = False) -> bool:
    """Whether such an object is only its attributes: a dataclass, or a library's cache of keys and values."""
    if kind.__module__ == TRANSFORMERS_CACHES:  # it grows with each layer and token, so each call would need a graph
        return not is_argument
    is_cache = kind.__module__.startswith("diffusers.models.") and kind.__name__.endswith("Cache")
    return is_cache or dataclasses.is_dataclass(kind)


def _is_cache_class(value: Any) -> bool:
    return isinstance(value, type) and value.__module__ == TRANSFORMERS_CACHES


def _flatten_weight(weight: Any, tensors: list[Tensor]) -> Hashable:
    """Append the plain tensors behind an offloaded weight. Return a `Form` for a subclass, and else its attributes."""
    if type(weight) in (Tensor, torch.nn.Parameter) or is_plain_tensor(weight) or not is_strided(weight):
        tensors.append(weight)
        return _attributes(weight)
    if not is_wrapper(weight):
        tensors.append(as_plain(weight))
        return Form(type(weight), None, _attributes(weight), dict(vars(weight)))
    if not hasattr(weight, "__tensor_flatten__"):
        raise OpaqueValueError(f"an offloaded {type(weight).__name__} has no __tensor_flatten__")
    names, context = weight.__tensor_flatten__()
    tensors += [getattr(weight, name) for name in names]
    context = (context, weight.shape, weight.stride())
    return Form(type(weight), tuple(names), repr((context, weight.dtype)), context)


def _attributes(weight: Tensor) -> Hashable:
    """A weight's own attributes, for the key. Only plain values can be part of that."""
    if not vars(weight):
        return None
    kept = {name: value for name, value in vars(weight).items() if "_dynamo" not in name and name not in _BUFFER_MARKS}
    spec = flatten(kept, tensors := list[Tensor]())
    if tensors:
        raise OpaqueValueError(
            "an offloaded weight has a tensor as an attribute, which is neither a plain value nor an input"
        )
    return spec if spec[2] else None


def _items_of(container: Any) -> list[tuple[Any, Any]]:
    """The keys and items of a list, a dict or a record."""
    if isinstance(container, (list, dict)):
        return list(enumerate(container) if isinstance(container, list) else container.items())
    declared = dataclasses.fields(container) if dataclasses.is_dataclass(container) else ()
    fields = {field.name: getattr(container, field.name) for field in declared}
    return list((fields | getattr(container, "__dict__", {})).items())


def containers_in(value: Any) -> list[Any]:
    flatten(value, [], found := NonTensors(are_arguments=False))
    return found.containers


def _with_own_memory(inputs: Tensors, indices: Collection[int]) -> tuple[int, ...]:
    """A write to a tensor that shares its memory would change another input too, and a program wouldn't repeat that."""
    storages = [tensor.untyped_storage()._cdata for tensor in inputs]
    return tuple([index for index, storage in enumerate(storages) if index in indices and storages.count(storage) == 1])


def _aliases(objects: list[Any]) -> tuple[int, ...] | None:
    """For each object, the index at which it first occurs; None if no object occurs twice."""
    ids = list(map(id, objects))
    return None if len(set(ids)) == len(ids) else tuple(map(ids.index, ids))


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    strides = None if tensor.is_contiguous() else tensor.stride()
    return (tensor.shape, tensor.dtype, tensor.device, strides, type(tensor))


def _global_settings() -> Hashable:
    """torch's global settings that change what a recorded operator does."""
    try:
        precision: Hashable = (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32)
    except RuntimeError:  # the newer per-backend settings are in use, and torch then forbids reading the older ones
        precision = (torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.fp32_precision)
    return (precision, torch.get_default_dtype())

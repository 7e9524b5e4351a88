"""Finds everything that a module or function can reach: weights, attributes, hooks, closures and globals."""

import contextlib
import datetime
import decimal
import enum
import functools
import logging
import os
import re
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from . import hooks, libraries
from .slots import Slot, all_names, cell_slots, global_names, member_slots
from .subclasses import is_plain_tensor, is_wrapper

PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device, range)
_PATCHES = "patches"  # ComfyUI's name for a weight's LoRAs: a list of tuples that each begin with a strength
_STRENGTHS = ("scaling", "scale", _PATCHES)  # peft's layers and IP-Adapter's processors use the first two names
_UNNAMED_KEYS = ("", "_modules", "_parameters", "_buffers")  # messages leave these out of an attribute's path
_DEEPEST_RECURSION = 100  # what lies deeper is scanned afterwards, as a root of its own
_LARGE_CONTAINER = 10_000  # a longer container of plain values is described by a hash, not item by item
_MOST_OBJECTS = 1_000_000  # comparing more on every call would cost more than a graph gains
_GLOBAL_HOOKS = ("_global_forward_hooks", "_global_forward_pre_hooks")
# If only a module's `forward` is wrapped, these hooks of it run outside the graph.
_OUTER_HOOKS = [name for name in vars(nn.Module()) if name.startswith(("_forward_hooks", "_forward_pre_hooks"))]
# Sibling blocks differ in these attributes, which most calls never read. So they are treated as floats are.
_LAYER_NUMBERS = ("layer_idx", "layer_id", "layer_index", "block_idx", "block_id", "block_index")
_OWN_CALLS = ("forward", "__call__")


class Snapshot:
    """`description` lists everything that decides the computation, except for the values of weights and floats.

    The scan has two phases. The first visits the objects that the root holds, which `Clone` can copy. The second visits
    what a clone shares with the original: classes, the globals that their methods use, and Python modules' variables.
    """

    def __init__(
        self, root: Any, weights_are_inputs: bool = False, is_block: bool = False, callables: Sequence[Any] = ()
    ) -> None:
        """`callables` are among the root's arguments. They count as a part of it."""
        self.root, self._weights_are_inputs, self._is_block = root, weights_are_inputs, is_block
        self.callables = callables
        self.modules: list[nn.Module] = []
        self.input_weights: list[Slot] = []  # with `weights_are_inputs`, the parameters and buffers; not in `tensors`
        self.weight_dicts: list[dict[str, Any]] = []  # the dicts that hold those
        self.layer_numbers: set[int] = set()  # indices into `scalar_slots` of a block's own position in its model
        self.description: list[tuple[int, Any, Any]] = []  # a row for each object: its depth, key and summary
        self.identities: list[tuple[int, Any]] = []  # the row and the object, for what is compared by identity
        self.tensors: list[Tensor] = []
        self.buffers: list[Any] = []  # numpy arrays, and other objects that expose their memory
        self.dicts: list[dict[Any, Any]] = []
        self.keyed: list[dict[Any, Any]] = []  # the dicts whose keys are data, and are watched too
        self.sequences: list[Any] = []
        self.namespaces: list[Any] = []  # the variables of libraries' modules and classes, which people patch
        self.library_code: dict[str, Any] = {}  # the functions and settings in those namespaces, by name
        self.native_objects: set[int] = set()  # ids of objects whose state is kept in C
        self.unwatchable: str | None = None  # why a change of this module could go unnoticed
        self._size = 0
        self.variables: list[Slot] = []
        self.hidden: list[
            tuple[int, Callable[[], object]]
        ] = []  # the row of a generator or iterator, and its state's reader
        self.scalar_slots: list[Slot] = []  # where the floats are kept; their values aren't in the description
        self.scalar_rows: list[int] = []
        self.strengths: set[int] = (
            set()
        )  # indices into `scalar_slots` of LoRA and IP-Adapter scales, which change often
        self.cloneable: set[int] = set()  # ids of the objects of the first phase
        self.is_training = False
        self._classes: dict[type, None] = {}
        self._has_user_code = self._is_shared = False
        self.rows: dict[Any, int] = {}  # for the id of each visited object, its row in the description
        self._shared: list[tuple[str, Slot]] = []
        self._hooked: dict[str, Any] | None = None  # the attributes of a module whose hooks run outside the root
        if isinstance(root, types.MethodType) and isinstance(root.__self__, nn.Module):
            self.rows |= {id(vars(root.__self__)[name]): -1 for name in _OUTER_HOOKS}
            self._hooked = vars(root.__self__) if hooks.is_own_forward(root, root.__self__) else None
        self._visit(root, 0, "")
        for function in callables:
            self._visit(function, 0, getattr(function, "__name__", type(function).__name__))
        self._is_shared = True
        self._shared += [("global hooks", Slot(vars(nn.modules.module), name)) for name in _GLOBAL_HOOKS]
        for name, slot in self._shared:  # the list grows during the loop
            self._variable(slot, 0, name)
        self._library_namespaces()

    def library_sources(self) -> list[Any] | None:
        is_hooked = any(vars(nn.modules.module)[name] for name in _GLOBAL_HOOKS)
        return None if self._has_user_code or is_hooked else libraries.library_sources(self._classes)

    def name(self, row: int) -> str:
        """The path to a row's object, such as `mid_block._forward_hooks[0].seen`."""
        depth, keys = self.description[row][0] + 1, []
        for level, key, _ in self.description[row::-1]:
            if level < depth:
                depth = level
                keys.append(key)
        parts = (f".{key}" if isinstance(key, str) else f"[{key!r}]" for key in keys[::-1] if key not in _UNNAMED_KEYS)
        return "".join(parts).lstrip(".") or "the module"

    def name_of(self, thing: Any) -> str:
        return next((self.name(row) for row, known in self.identities if known is thing), "a tensor that it reads")

    @contextlib.contextmanager
    def replacing(self, stand_ins: dict[int, Tensor]) -> Iterator[None]:
        """Inside this context, the module holds other tensors in place of the ones with these ids."""
        slots = [*self.variables, *(Slot(holder, key) for holder in self.dicts for key in holder)]
        slots += [Slot(items, i) for items in self.sequences if isinstance(items, list) for i in range(len(items))]
        originals = [(slot, slot.get()) for slot in slots if id(slot.get()) in stand_ins]
        try:
            for slot, tensor in originals:
                slot.set(stand_ins[id(tensor)])
            yield
        finally:
            for slot, tensor in originals:
                if slot.get() is stand_ins[id(tensor)]:
                    slot.set(tensor)

    def _library_namespaces(self) -> None:
        """Watch the libraries' functions, since `F.scaled_dot_product_attention = other` changes a model too."""
        bases = {base for kind in self._classes for base in kind.__mro__[:-1] if not libraries.is_user_code(base)}
        classes = [base for base in bases - {nn.Module} if libraries.package_of(base) in libraries.LIBRARIES]
        in_libraries = (base for base in classes if libraries.package_of(base) not in libraries.trusted)
        owners: set[Any] = {nn.functional, *classes, *(sys.modules.get(base.__module__) for base in in_libraries)}
        for owner in owners - {None}:
            self.namespaces.append(vars(owner))
            for name, value in list(vars(owner).items()):
                if not name.startswith("__") and isinstance(value, _LIBRARY_CODE):
                    self.library_code[f"{owner.__name__}.{name}"] = value

    def _slot(self, slot: Slot, value: Any, depth: int, key: Any, is_strength: bool = False) -> None:
        is_layer_number = self._is_block and key in _LAYER_NUMBERS and isinstance(value, int)
        is_scalar = isinstance(value, float) or (is_strength and _is_strength(value)) or is_layer_number
        if is_scalar and not self._is_shared:
            if is_layer_number:
                self.layer_numbers.add(len(self.scalar_slots))
            if is_strength:
                self.strengths.add(len(self.scalar_slots))
            self.scalar_slots.append(slot)
            self.scalar_rows.append(len(self.description))
            self.description.append((depth, key, "number"))
        else:
            self._visit(value, depth, key, is_strength)

    def _variable(self, slot: Slot, depth: int, key: str) -> None:
        if (id(slot.holder), slot.key) not in self.rows:
            self.rows[id(slot.holder), slot.key] = len(self.description)
            self.variables.append(slot)
            self._slot(slot, slot.get(), depth, key)

    def _visit(self, value: Any, depth: int, key: Any, is_strength: bool = False) -> None:
        row, self._size = len(self.description), self._size + 1
        if isinstance(value, PLAIN) or id(value) in self.rows:
            self.description.append((depth, key, repr(value) if isinstance(value, PLAIN) else self.rows[id(value)]))
            return
        if self._is_too_large():
            return
        if depth > _DEEPEST_RECURSION:
            self._opaque(value, depth)
            self._shared.append((type(value).__name__, Slot([value], 0)))
            return
        if not isinstance(value, (tuple, types.MethodType, types.BuiltinFunctionType)):  # temporary, so ids recur
            self.rows[id(value)] = row
        if isinstance(value, Tensor):
            self._tensor(value, depth, key)
            return
        if self._weights_are_inputs and key in ("_parameters", "_buffers") and not self._is_shared:
            self._input_weights(value, depth, key)
            return
        self.description.append((depth, key, type(value).__qualname__))
        depth += 1
        if isinstance(value, (dict, list, tuple, set, frozenset, deque)):
            self.keyed += [value] if isinstance(value, dict) and key not in _UNNAMED_KEYS[1:] else []
            self._container(value, depth, is_strength or key in _STRENGTHS)
        elif (parts := wrapped_parts(value)) is not None:
            for part in parts:
                self._visit(part, depth, "")
        elif isinstance(value, (types.FunctionType, types.BuiltinFunctionType, type)):
            self._code(value, depth)
        else:
            self._object(value, depth)

    def _is_too_large(self) -> bool:
        if self._size > _MOST_OBJECTS:
            self._has_user_code, self.unwatchable = True, f"can reach over {_MOST_OBJECTS:,} objects, too many to watch"
        return self._size > _MOST_OBJECTS

    def _tensor(self, tensor: Tensor, depth: int, key: Any) -> None:
        self.tensors.append(tensor)
        self.identities.append((len(self.description), tensor))
        if is_plain_tensor(tensor) or isinstance(tensor, FakeTensor):
            layout: Any = None if tensor.is_contiguous() else tensor.stride()
        else:
            layout = type(tensor).__qualname__
            self._has_user_code |= libraries.package_of(type(tensor)) not in libraries.LIBRARIES or tensor.is_sparse
        self.description.append((depth, key, (tuple(tensor.size()), str(tensor.dtype), str(tensor.device), layout)))
        if isinstance(tensor, FakeTensor) or libraries.package_of(type(tensor)) in libraries.overlooked_packages:
            return
        # A quantised weight keeps its scales and its format in attributes. ComfyUI-GGUF keeps its LoRAs there too.
        if (
            type(patches := vars(tensor).get(_PATCHES)) is list
            and patches
            and not (self._is_shared or is_plain_tensor(tensor) or is_wrapper(tensor))
        ):
            self._attributes(tensor, depth + 1)
        elif not all(libraries.is_overlooked(*item) for item in vars(tensor).items()):
            self._shared.append((str(key), Slot(tensor, "__dict__", True)))
        else:
            self.dicts.append(vars(tensor))

    def _input_weights(self, weights: dict[str, Any], depth: int, key: str) -> None:
        names = [name for name, weight in weights.items() if weight is not None]
        self._mark_cloneable(weights)
        self.weight_dicts.append(weights)
        self.input_weights += [Slot(weights, name) for name in names]
        self.description.append((depth, key, names))

    def _container(self, container: Any, depth: int, is_strength: bool) -> None:
        if len(container) > _LARGE_CONTAINER and self._summarise(container, depth):
            return
        self._mark_cloneable(container)
        if isinstance(container, dict):
            self._items(container, depth, is_strength)
        elif isinstance(container, (list, deque)):
            self.sequences.append(container)
            for index, item in enumerate(list(container)):
                self._slot(Slot(container, index), item, depth, index, is_strength)
        else:
            if isinstance(container, set):
                self.sequences.append(container)
            for index, item in enumerate(container if isinstance(container, tuple) else sorted(container, key=repr)):
                if is_strength and type(container) is tuple and isinstance(item, float):
                    self._slot(Slot(container, index), item, depth, index, is_strength)
                else:
                    self._visit(item, depth, index, is_strength and type(item) in (list, tuple))
        if libraries.is_user_code(type(container)) and hasattr(container, "__dict__"):
            self._object(container, depth)

    def _summarise(self, container: Any, depth: int) -> bool:
        """Describe a large container, such as a vocabulary, in one row. Return False if it holds other objects."""
        items = [*container, *container.values()] if isinstance(container, dict) else container
        if not all(issubclass(kind, PLAIN) for kind in set(map(type, items))):
            return False
        self._size += len(container)
        if not self._is_too_large():
            self.dicts += [container] if isinstance(container, dict) else []
            self.sequences.append(container)
            self._opaque(container, depth, xxhash.xxh3_64_intdigest(repr(items).encode()))
        return True

    def _items(self, items: dict[Any, Any], depth: int, is_strength: bool = False) -> None:
        self.dicts.append(items)
        for index, (key, item) in enumerate(list(items.items())):
            is_outer = items is self._hooked and key in hooks.OUTER_ATTRIBUTES
            if is_outer or (isinstance(key, PLAIN) and libraries.is_overlooked(key, item)):
                continue
            if not isinstance(key, PLAIN):
                self._visit(key, depth, index)
            self._slot(Slot(items, key), item, depth, key if isinstance(key, PLAIN) else index, is_strength)

    def _code(self, code: Any, depth: int) -> None:
        """Visit a function or a class."""
        self.description.append((depth, "", f"{code.__module__}.{code.__qualname__}"))
        self._has_user_code |= libraries.package_of(code) not in libraries.LIBRARIES or "<" in code.__qualname__
        if isinstance(code, types.BuiltinFunctionType):
            if not isinstance(code.__self__, (types.ModuleType, type)):  # such as a list's `append`
                self._visit(code.__self__, depth, "")
            return
        self.identities.append((len(self.description) - 1, getattr(code, "__code__", code)))
        if isinstance(code, type):
            self._class(code)
            return
        self._mark_cloneable(code)
        for name, slot in cell_slots(code):
            self._mark_cloneable(slot.holder)
            self._variable(slot, depth, name)
        if libraries.is_user_code(code):
            self._mark_cloneable(code.__globals__)
            for name in global_names(code.__code__):
                self._variable(Slot(code.__globals__, name), depth, name)
            self._modules_named_by(code)
            if self._is_block and "id" in global_names(code.__code__):  # a table by `id` can tell siblings apart
                self._opaque(self.root, depth)
            for part in (code.__defaults__, code.__kwdefaults__, vars(code)):
                self._visit(part, depth, "")

    def _modules_named_by(self, function: types.FunctionType) -> None:
        """Find uses such as `settings.SCALE`, by trying each of the code's names on each module that it refers to."""
        slots = [Slot(function.__globals__, name) for name in global_names(function.__code__)]
        values = [slot.get() for slot in (*slots, *(slot for _, slot in cell_slots(function)))]
        modules = [value for value in values if isinstance(value, types.ModuleType)]
        names = all_names(function.__code__) if modules else []
        for module in modules:  # the list grows during the loop
            if reader := libraries.global_generator_reader(module, names):
                self.hidden.append((self.rows[id(module)], reader))
            for name in filter(vars(module).__contains__, names if libraries.is_user_code(module) else ()):
                self._shared.append((f"{module.__name__}.{name}", Slot(vars(module), name)))
                if isinstance(inner := vars(module)[name], types.ModuleType) and inner not in modules:
                    self.rows.setdefault(id(inner), self.rows[id(module)])
                    modules.append(inner)

    def _class(self, kind: type) -> None:
        for base in kind.__mro__:
            is_trusted = libraries.package_of(base) in libraries.trusted
            for name, value in vars(base).items() if is_trusted or libraries.is_user_code(base) else ():
                if name != "__call__" and name.startswith(("__", "_abc_")):
                    continue
                slot = Slot(base, name, True)
                if isinstance(value, classmethod):  # looking it up on the class gives a new object every time
                    slot = Slot(value, "__func__", True)
                    self.namespaces.append(vars(base))
                # `_library_namespaces` watches a trusted class's own methods.
                if not (is_trusted and type(slot.get()) is _FUNCTION and not libraries.is_user_code(slot.get())):
                    self._shared.append((f"{base.__name__}.{name}", slot))
        self.variables += [Slot(kind, name, True) for name in _OWN_CALLS if isinstance(vars(kind).get(name), _FUNCTION)]

    def _object(self, value: Any, depth: int) -> None:
        kind = type(value)
        if kind not in self._classes:
            self._classes[kind] = None
            self._class(kind)
        if reader := libraries.hidden_state_reader(value):
            self.hidden.append((len(self.description) - 1, reader))
        if (contents := buffer_hash(value)) is not None:
            self.buffers.append(value)
            self._opaque(value, depth, contents)
            if isinstance(value, np.ndarray) and value.dtype == object:
                self._shared.append(("ndarray", Slot([value.tolist()], 0)))
            return
        if isinstance(value, _OPAQUE) or kind.__module__.startswith(_OPAQUE_PACKAGES):
            self._opaque(value, depth)
            return
        if not (_is_written_in_python(kind) or isinstance(value, (*_CONTAINERS, *_WITHOUT_STATE))):
            self.native_objects.add(id(value))
        if self._is_shared or _can_clone(value):
            self._mark_cloneable(value)
            self.modules += [value] if isinstance(value, nn.Module) else []
            self.is_training |= isinstance(value, nn.Module) and libraries.is_training(value)
            self._attributes(value, depth)
        else:
            self._opaque(value, depth)
            self._shared += [(kind.__name__, Slot([vars(value)], 0))] if hasattr(value, "__dict__") else []
            self._shared += [(kind.__name__, Slot([value()], 0))] if isinstance(value, weakref.ref) else []

    def _attributes(self, value: Any, depth: int) -> None:
        if hasattr(value, "__dict__") and id(vars(value)) not in self.rows:
            self.rows[id(vars(value))] = len(self.description) - 1
            self._mark_cloneable(vars(value))
            self._items(vars(value), depth)
        elif not member_slots(value):
            self._opaque(value, depth)
        for slot in member_slots(value):
            self._variable(slot, depth, slot.key)

    def _opaque(self, value: Any, depth: int, content: Any = None) -> None:
        self._has_user_code = True
        self.identities.append((len(self.description), value))
        self.description.append((depth, "", content))

    def _mark_cloneable(self, value: Any) -> None:
        if not self._is_shared:
            self.cloneable.add(id(value))


_FUNCTION = types.FunctionType
_LIBRARY_CODE = (_FUNCTION, types.BuiltinFunctionType, functools.partial, property, bool, float, str)
_CONTAINERS = (nn.Module, types.SimpleNamespace, dict, list, deque)
_WITHOUT_STATE = (
    *(re.Pattern, decimal.Decimal, datetime.date, datetime.timedelta, slice),
    *(type(threading.Lock()), type(threading.RLock())),
)
_OPAQUE = (types.ModuleType, logging.Logger, threading.Thread, type(os.environ))
_OPAQUE_PACKAGES = ("sdgraph.runtime", "torch._dynamo", "torch.fx.graph.")


class Difference(NamedTuple):
    name: str  # the path to the first object that differs
    fills_a_gap: bool = False  # something was only added, as by a cache that is filled at first use
    is_weight: bool = False  # a tensor was replaced by one like it, or got other storage


def first_difference(before: Snapshot, after: Snapshot) -> Difference | None:
    if before.description == after.description:
        for name in before.library_code.keys() | after.library_code.keys():
            if before.library_code.get(name) != after.library_code.get(name):
                return Difference(name, fills_a_gap=name not in before.library_code)
        pairs = zip(before.identities, after.identities, strict=True)
        changed = next((new for old, new in pairs if old[1] is not new[1]), None)
        return changed and Difference(after.name(changed[0]), is_weight=isinstance(changed[1], Tensor))
    rows = zip_longest(before.description, after.description, fillvalue=(-1, None, None))
    row, old, new = next((row, old, new) for row, (old, new) in enumerate(rows) if old != new)
    if old[:2] == new[:2]:
        return Difference(after.name(row), fills_a_gap=old[2] == "None")
    if len(after.description) < len(before.description):
        return Difference(before.name(min(row, len(before.description) - 1)))
    row = min(row, len(after.description) - 1)
    parent = next((above for level, _, above in after.description[row::-1] if level < new[0]), None)
    return Difference(after.name(row), fills_a_gap=parent not in ("list", "deque", "set"))


def buffer_hash(value: Any) -> tuple[Any, ...] | None:
    """The shape and a hash of an object that exposes its memory, such as an array; None for any other object."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "Mm":  # dates have no buffer format
        value = value.view(np.int64)
    with contextlib.suppress(TypeError, ValueError), memoryview(value) as view:
        return view.shape, view.format, xxhash.xxh3_64_intdigest(view if view.c_contiguous else view.tobytes())
    return None


def wrapped_parts(value: Any) -> list[Any] | None:
    """The parts of a callable that only passes calls on, such as a bound method; None for any other value."""
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget]
    return [value.sdgraph_target] if hasattr(type(value), "sdgraph_target") else None


def _is_strength(value: Any) -> bool:
    """A LoRA scale may be an int. For hot swapping, PEFT keeps it in a tensor until `set_adapters` is called."""
    if type(value) is Tensor:
        return not (value.dim() or value.requires_grad or value.is_inference()) and value.dtype == torch.float32
    return isinstance(value, int) and type(value) is not bool


def _can_clone(value: Any) -> bool:
    """A type written in C may keep state elsewhere, and a clone's finalizer could close what the original uses."""
    kind = type(value)
    if isinstance(value, _CONTAINERS):
        return True
    has_attributes = hasattr(value, "__dict__") or bool(member_slots(value))
    is_safe = _is_written_in_python(kind) and not hasattr(kind, "__del__") and kind.__module__ != "threading"
    return has_attributes and is_safe


def _is_written_in_python(kind: type) -> bool:
    return all("__module__" in vars(base) and "__new__" not in vars(base) for base in kind.__mro__[:-1])

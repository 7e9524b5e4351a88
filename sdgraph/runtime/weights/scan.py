"""Finds everything that a module or function can reach: weights, attributes, hooks, closures and globals."""

from __future__ import annotations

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
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from . import hidden_state, stock
from .slots import Slot, all_names, cell_slots, global_names, member_slots

PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device, range)
_STRENGTHS = ("scaling", "scale")  # peft's layers and IP-Adapter's processors keep theirs in containers of these names
_UNSPOKEN = ("", "_modules", "_parameters", "_buffers")
_DEEPEST_RECURSION = 100  # what lies deeper is scanned afterwards, as a root of its own
_LARGE_CONTAINER = 10_000  # a longer container of plain values is described by a hash, not item by item
_MOST_OBJECTS = 1_000_000  # comparing more on every call would cost more than a graph gains
_GLOBAL_HOOKS = ("_global_forward_hooks", "_global_forward_pre_hooks")
# A module's own hooks run around its `forward`, and so outside a stage that is only that.
_OUTER_HOOKS = [name for name in vars(nn.Module()) if name.startswith(("_forward_hooks", "_forward_pre_hooks"))]
_OWN_CALLS = ("forward", "__call__")


class Scan:
    """`description` holds all that shapes the computation, but not the values of weights and numbers.

    What the root holds comes first, and can be cloned. Then comes what a clone would share with it: classes, what
    their methods name, and other Python modules' variables.
    """

    def __init__(self, root: Any) -> None:
        self.root = root
        self.description: list[tuple[int, Any, Any]] = []  # depth, key, and what is there
        self.identities: list[tuple[int, Any]] = []  # things told apart only by being the same object, with their row
        self.tensors: list[Tensor] = []
        self.buffers: list[Any] = []  # numpy arrays, and other objects that expose their memory
        self.dicts: list[dict[Any, Any]] = []
        self.keyed: list[dict[Any, Any]] = []  # those whose keys are data, and so are watched too
        self.sequences: list[Any] = []
        self.namespaces: list[Any] = []  # the variables of libraries' modules and classes, which people patch
        self.library_code: dict[str, Any] = {}  # the functions and settings in them, by name
        self.native_objects: set[int] = set()  # ids of objects whose state is kept in C
        self.unwatchable: str | None = None  # why a change of this module could go unnoticed
        self._size = 0
        self.variables: list[Slot] = []
        self.hidden: list[tuple[int, hidden_state.Reader]] = []
        self.number_slots: list[Slot] = []  # floats, which may change without a new description
        self.number_rows: list[int] = []
        self.strengths: set[int] = set()  # the numbers that are expected to
        self.cloneable: set[int] = set()
        self.is_training = False
        self._classes: dict[type, None] = {}
        self._foreign = self._is_shared = False
        self._seen: dict[Any, int] = {}
        self._shared: list[tuple[str, Slot]] = []
        if isinstance(root, types.MethodType) and isinstance(root.__self__, nn.Module):
            self._seen |= {id(vars(root.__self__)[name]): -1 for name in _OUTER_HOOKS}
        self._visit(root, 0, "")
        self._is_shared = True
        self._shared += [("global hooks", Slot(vars(nn.modules.module), name)) for name in _GLOBAL_HOOKS]
        for name, slot in self._shared:  # it grows meanwhile
            self._variable(slot, 0, name)
        self._library_namespaces()

    def stock_sources(self) -> list[Any] | None:
        is_hooked = any(vars(nn.modules.module)[name] for name in _GLOBAL_HOOKS)
        return None if self._foreign or is_hooked else stock.stock_sources(self._classes)

    def name(self, row: int) -> str:
        """Such as `mid_block._forward_hooks[0].seen`."""
        depth, keys = self.description[row][0] + 1, []
        for level, key, _ in self.description[row::-1]:
            if level < depth:
                depth = level
                keys.append(key)
        parts = (f".{key}" if isinstance(key, str) else f"[{key!r}]" for key in keys[::-1] if key not in _UNSPOKEN)
        return "".join(parts).lstrip(".") or "the module"

    def name_of(self, thing: Any) -> str:
        return next((self.name(row) for row, known in self.identities if known is thing), "a tensor that it reads")

    def _library_namespaces(self) -> None:
        """Watch the libraries' functions, since `F.scaled_dot_product_attention = other` changes a model too."""
        bases = {base for kind in self._classes for base in kind.__mro__[:-1] if not stock.is_foreign(base)}
        classes = [base for base in bases - {nn.Module} if stock.package_of(base) in stock.LIBRARIES]
        owners: set[Any] = {nn.functional, *classes, *(sys.modules.get(base.__module__) for base in classes)}
        for owner in owners - {None}:
            self.namespaces.append(vars(owner))
            for name, value in list(vars(owner).items()):
                if not name.startswith("__") and isinstance(value, _LIBRARY_CODE):
                    self.library_code[f"{owner.__name__}.{name}"] = value

    def _slot(self, slot: Slot, value: Any, depth: int, key: Any, is_strength: bool = False) -> None:
        is_number = isinstance(value, float) or (is_strength and _is_strength(value))
        if is_number and not self._is_shared:
            if is_strength:
                self.strengths.add(len(self.number_slots))
            self.number_slots.append(slot)
            self.number_rows.append(len(self.description))
            self.description.append((depth, key, "number"))
        else:
            self._visit(value, depth, key, is_strength)

    def _variable(self, slot: Slot, depth: int, key: str) -> None:
        if (id(slot.holder), slot.key) not in self._seen:
            self._seen[id(slot.holder), slot.key] = len(self.description)
            self.variables.append(slot)
            self._slot(slot, slot.get(), depth, key)

    def _visit(self, value: Any, depth: int, key: Any, is_strength: bool = False) -> None:
        row, self._size = len(self.description), self._size + 1
        if isinstance(value, PLAIN) or id(value) in self._seen:
            self.description.append((depth, key, repr(value) if isinstance(value, PLAIN) else self._seen[id(value)]))
            return
        if self._is_too_large():
            return
        if depth > _DEEPEST_RECURSION:
            self._opaque(value, depth)
            self._shared.append((type(value).__name__, Slot([value], 0)))
            return
        if not isinstance(value, (tuple, types.MethodType, types.BuiltinFunctionType)):  # their ids recur
            self._seen[id(value)] = row
        if isinstance(value, Tensor):
            self._tensor(value, depth, key)
            return
        self.description.append((depth, key, type(value).__qualname__))
        depth += 1
        if isinstance(value, (dict, list, tuple, set, frozenset, deque)):
            self.keyed += [value] if isinstance(value, dict) and key not in _UNSPOKEN[1:] else []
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
            self._foreign, self.unwatchable = True, f"can reach over {_MOST_OBJECTS:,} objects, too many to watch"
        return self._size > _MOST_OBJECTS

    def _tensor(self, tensor: Tensor, depth: int, key: Any) -> None:
        self.tensors.append(tensor)
        self.identities.append((len(self.description), tensor))
        self._foreign |= not is_plain_tensor(tensor)
        strides = None if not is_plain_tensor(tensor) or tensor.is_contiguous() else tensor.stride()
        self.description.append((depth, key, (tuple(tensor.shape), str(tensor.dtype), str(tensor.device), strides)))
        if isinstance(tensor, FakeTensor) or stock.package_of(type(tensor)) in stock.trusted:
            return
        # A quantised weight keeps its scales and its format in attributes.
        if not all(stock.is_overlooked(*item) for item in vars(tensor).items()):
            self._shared.append((str(key), Slot([vars(tensor)], 0)))
        else:
            self.dicts.append(vars(tensor))

    def _container(self, container: Any, depth: int, is_strength: bool) -> None:
        if len(container) > _LARGE_CONTAINER and self._summarise(container, depth):
            return
        self._own(container)
        if isinstance(container, dict):
            self._items(container, depth, is_strength)
        elif isinstance(container, (list, deque)):
            self.sequences.append(container)
            for place, item in enumerate(list(container)):
                self._slot(Slot(container, place), item, depth, place, is_strength)
        else:
            if isinstance(container, set):
                self.sequences.append(container)
            for place, item in enumerate(container if isinstance(container, tuple) else sorted(container, key=repr)):
                self._visit(item, depth, place)
        if stock.is_foreign(type(container)) and hasattr(container, "__dict__"):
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
        for place, (key, item) in enumerate(list(items.items())):
            if isinstance(key, PLAIN) and stock.is_overlooked(key, item):
                continue
            if not isinstance(key, PLAIN):
                self._visit(key, depth, place)
            self._slot(Slot(items, key), item, depth, key if isinstance(key, PLAIN) else place, is_strength)

    def _code(self, code: Any, depth: int) -> None:
        """A function or a class."""
        self.description.append((depth, "", f"{code.__module__}.{code.__qualname__}"))
        self._foreign |= stock.package_of(code) not in stock.LIBRARIES or "<" in code.__qualname__
        if isinstance(code, types.BuiltinFunctionType):
            if not isinstance(code.__self__, (types.ModuleType, type)):  # such as a list's `append`
                self._visit(code.__self__, depth, "")
            return
        self.identities.append((len(self.description) - 1, getattr(code, "__code__", code)))
        if isinstance(code, type):
            self._class(code)
            return
        self._own(code)
        for name, slot in cell_slots(code):
            self._own(slot.holder)
            self._variable(slot, depth, name)
        if stock.is_foreign(code):
            self._own(code.__globals__)
            for name in global_names(code.__code__):
                self._variable(Slot(code.__globals__, name), depth, name)
            self._modules_named_by(code)
            for part in (code.__defaults__, code.__kwdefaults__, vars(code)):
                self._visit(part, depth, "")

    def _modules_named_by(self, function: types.FunctionType) -> None:
        """`settings.SCALE` is found by trying each name in the code on each module that it refers to."""
        slots = [Slot(function.__globals__, name) for name in global_names(function.__code__)]
        values = [slot.get() for slot in (*slots, *(slot for _, slot in cell_slots(function)))]
        modules = [value for value in values if isinstance(value, types.ModuleType)]
        names = all_names(function.__code__) if modules else []
        for module in modules:  # it grows meanwhile
            if reader := hidden_state.reader_of_module(module, names):
                self.hidden.append((self._seen[id(module)], reader))
            for name in filter(vars(module).__contains__, names if stock.is_foreign(module) else ()):
                self._shared.append((f"{module.__name__}.{name}", Slot(vars(module), name)))
                if isinstance(inner := vars(module)[name], types.ModuleType) and inner not in modules:
                    self._seen.setdefault(id(inner), self._seen[id(module)])
                    modules.append(inner)

    def _class(self, kind: type) -> None:
        for base in filter(stock.is_foreign, kind.__mro__):
            names = [name for name in vars(base) if name == "__call__" or not name.startswith(("__", "_abc_"))]
            self._shared += [(f"{base.__name__}.{name}", Slot(base, name, True)) for name in names]
        self.variables += [Slot(kind, name, True) for name in _OWN_CALLS if isinstance(vars(kind).get(name), _FUNCTION)]

    def _object(self, value: Any, depth: int) -> None:
        kind = type(value)
        if kind not in self._classes:
            self._classes[kind] = None
            self._class(kind)
        if reader := hidden_state.reader_of(value):
            self.hidden.append((len(self.description) - 1, reader))
        if (contents := buffer_hash(value)) is not None:
            self.buffers.append(value)
            self._opaque(value, depth, contents)
            if isinstance(value, np.ndarray) and value.dtype == object:
                self._shared.append(("ndarray", Slot([value.tolist()], 0)))
            return
        if isinstance(value, _OPAQUE) or kind.__module__.startswith(_OPAQUE_HOMES):
            self._opaque(value, depth)
            return
        if not (_is_written_in_python(kind) or isinstance(value, (*_CONTAINERS, *_WITHOUT_STATE))):
            self.native_objects.add(id(value))
        if self._is_shared or _can_clone(value):
            self._own(value)
            self.is_training |= isinstance(value, nn.Module) and getattr(value, "training", False)
            self._attributes(value, depth)
        else:
            self._opaque(value, depth)
            self._shared += [(kind.__name__, Slot([vars(value)], 0))] if hasattr(value, "__dict__") else []
            self._shared += [(kind.__name__, Slot([value()], 0))] if isinstance(value, weakref.ref) else []

    def _attributes(self, value: Any, depth: int) -> None:
        if hasattr(value, "__dict__") and id(vars(value)) not in self._seen:
            self._seen[id(vars(value))] = len(self.description) - 1
            self._own(vars(value))
            self._items(vars(value), depth)
        elif not member_slots(value):
            self._opaque(value, depth)
        for slot in member_slots(value):
            self._variable(slot, depth, slot.key)

    def _opaque(self, value: Any, depth: int, content: Any = None) -> None:
        self._foreign = True
        self.identities.append((len(self.description), value))
        self.description.append((depth, "", content))

    def _own(self, value: Any) -> None:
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
_OPAQUE_HOMES = ("sdgraph.runtime", "torch._dynamo", "torch.fx.graph.")


def is_plain_tensor(tensor: Tensor) -> bool:
    kind = type(tensor)
    is_known = kind in (Tensor, nn.Parameter) or stock.package_of(kind) in stock.trusted
    return is_known and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def buffer_hash(value: Any) -> tuple[Any, ...] | None:
    """The shape and a hash of an object that exposes its memory, such as an array; None for any other object."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "Mm":  # dates have no buffer format
        value = value.view(np.int64)
    with contextlib.suppress(TypeError, ValueError), memoryview(value) as view:
        return view.shape, view.format, xxhash.xxh3_64_intdigest(view if view.c_contiguous else view.tobytes())
    return None


def wrapped_parts(value: Any) -> list[Any] | None:
    """What a callable that only passes a call on is made of; None for anything else."""
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget]
    return [value.sdgraph_target] if hasattr(type(value), "sdgraph_target") else None


def _is_strength(value: Any) -> bool:
    """For hot swapping, peft keeps each in a tensor, until `set_adapters` makes it a float again."""
    if type(value) is Tensor:
        return not (value.dim() or value.requires_grad or value.is_inference()) and value.dtype == torch.float32
    return isinstance(value, int) and type(value) is not bool


def _can_clone(value: Any) -> bool:
    """A type written in C may keep state elsewhere, and a clone's finalizer could close what the original uses."""
    kind = type(value)
    if isinstance(value, _CONTAINERS):
        return True
    has_attributes = hasattr(value, "__dict__") or bool(member_slots(value))
    return (
        _is_written_in_python(kind)
        and has_attributes
        and not hasattr(kind, "__del__")
        and kind.__module__ != "threading"
    )


def _is_written_in_python(kind: type) -> bool:
    return all("__module__" in vars(base) and "__new__" not in vars(base) for base in kind.__mro__[:-1])

"""Finds everything that a module or function can reach: weights, attributes, hooks, closures and globals."""

from __future__ import annotations

import enum
import functools
import logging
import types
import weakref
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import hidden_state, stock
from .slots import Slot, all_names, cell_slots, global_names, member_slots

PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device, range)
_STRENGTHS = ("scaling", "scale")  # peft's layers and IP-Adapter's processors keep theirs in containers of these names
_UNSPOKEN = ("", "_modules", "_parameters", "_buffers")
_DEEPEST_OBJECT = 10
_LARGEST_CONTAINER = 10_000
_LARGEST_ARRAY = 1 << 20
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
        self.arrays: list[np.ndarray] = []
        self.dicts: list[dict[Any, Any]] = []
        self.keyed: list[dict[Any, Any]] = []  # those whose keys are data, and so are watched too
        self.sequences: list[Any] = []
        self.large: list[Any] = []  # only their lengths are watched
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
        self._visit(root, 0, "", 0)
        self._is_shared = True
        self._shared += [("global hooks", Slot(vars(nn.modules.module), name)) for name in _GLOBAL_HOOKS]
        for name, slot in self._shared:  # it grows meanwhile
            self._variable(slot, 0, name, 0)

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
        return self.name(next(row for row, known in self.identities if known is thing))

    def _slot(self, slot: Slot, value: Any, depth: int, key: Any, objects: int, is_strength: bool = False) -> None:
        is_number = isinstance(value, float) or (is_strength and _is_strength(value))
        if is_number and not self._is_shared:
            if is_strength:
                self.strengths.add(len(self.number_slots))
            self.number_slots.append(slot)
            self.number_rows.append(len(self.description))
            self.description.append((depth, key, "number"))
        else:
            self._visit(value, depth, key, objects, is_strength)

    def _variable(self, slot: Slot, depth: int, key: str, objects: int) -> None:
        if (id(slot.holder), slot.key) not in self._seen:
            self._seen[id(slot.holder), slot.key] = len(self.description)
            self.variables.append(slot)
            self._slot(slot, slot.get(), depth, key, objects)

    def _visit(self, value: Any, depth: int, key: Any, objects: int, is_strength: bool = False) -> None:
        """`objects` counts the plain objects between the last module and here."""
        row = len(self.description)
        if isinstance(value, PLAIN) or id(value) in self._seen:
            self.description.append((depth, key, repr(value) if isinstance(value, PLAIN) else self._seen[id(value)]))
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
            self._container(value, depth, objects, is_strength or key in _STRENGTHS)
        elif (parts := wrapped_parts(value)) is not None:
            for part in parts:
                self._visit(part, depth, "", objects)
        elif isinstance(value, (types.FunctionType, types.BuiltinFunctionType, type)):
            self._code(value, depth, objects)
        else:
            self._object(value, depth, 0 if isinstance(value, nn.Module) else objects + 1)

    def _tensor(self, tensor: Tensor, depth: int, key: Any) -> None:
        self.tensors.append(tensor)
        self.identities.append((len(self.description), tensor))
        self._foreign |= not is_plain_tensor(tensor)
        strides = None if not is_plain_tensor(tensor) or tensor.is_contiguous() else tensor.stride()
        self.description.append((depth, key, (tuple(tensor.shape), str(tensor.dtype), str(tensor.device), strides)))

    def _container(self, container: Any, depth: int, objects: int, is_strength: bool) -> None:
        if len(container) > _LARGEST_CONTAINER:
            self.large.append(container)
            self._opaque(container, depth, len(container))
            return
        self._own(container)
        if isinstance(container, dict):
            self._items(container, depth, objects, is_strength)
        elif isinstance(container, (list, deque)):
            self.sequences.append(container)
            for place, item in enumerate(list(container)):
                self._slot(Slot(container, place), item, depth, place, objects, is_strength)
        else:
            if isinstance(container, set):
                self.sequences.append(container)
            for place, item in enumerate(container if isinstance(container, tuple) else sorted(container, key=repr)):
                self._visit(item, depth, place, objects)
        if stock.is_foreign(type(container)) and hasattr(container, "__dict__"):
            self._object(container, depth, objects + 1)

    def _items(self, items: dict[Any, Any], depth: int, objects: int, is_strength: bool = False) -> None:
        self.dicts.append(items)
        for place, (key, item) in enumerate(list(items.items())):
            if isinstance(key, PLAIN) and stock.is_overlooked(key, item):
                continue
            if not isinstance(key, PLAIN):
                self._visit(key, depth, place, objects)
            self._slot(Slot(items, key), item, depth, key if isinstance(key, PLAIN) else place, objects, is_strength)

    def _code(self, code: Any, depth: int, objects: int) -> None:
        """A function or a class."""
        self.description.append((depth, "", f"{code.__module__}.{code.__qualname__}"))
        self._foreign |= stock.package_of(code) not in stock.LIBRARIES or "<" in code.__qualname__
        if isinstance(code, types.BuiltinFunctionType):
            if not isinstance(code.__self__, (types.ModuleType, type)):  # such as a list's `append`
                self._visit(code.__self__, depth, "", objects)
            return
        self.identities.append((len(self.description) - 1, getattr(code, "__code__", code)))
        if isinstance(code, type):
            self._class(code)
            return
        self._own(code)
        for name, slot in cell_slots(code):
            self._own(slot.holder)
            self._variable(slot, depth, name, objects)
        if stock.is_foreign(code):
            self._own(code.__globals__)
            for name in global_names(code.__code__):
                self._variable(Slot(code.__globals__, name), depth, name, objects)
            self._modules_named_by(code)
            for part in (code.__defaults__, code.__kwdefaults__, vars(code)):
                self._visit(part, depth, "", objects)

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

    def _object(self, value: Any, depth: int, objects: int) -> None:
        kind = type(value)
        if kind not in self._classes:
            self._classes[kind] = None
            self._class(kind)
        if reader := hidden_state.reader_of(value):
            self.hidden.append((len(self.description) - 1, reader))
        if isinstance(value, np.ndarray) and value.nbytes <= _LARGEST_ARRAY:
            self.arrays.append(value)
            self._opaque(value, depth, value.tobytes())
        elif objects > _DEEPEST_OBJECT or isinstance(value, _OPAQUE) or kind.__module__.startswith(_OPAQUE_HOMES):
            self._opaque(value, depth)
        elif self._is_shared or _can_clone(value):
            self._own(value)
            self.is_training |= isinstance(value, nn.Module) and getattr(value, "training", False)
            self._attributes(value, depth, objects)
        else:
            self._opaque(value, depth)
            self._shared += [(kind.__name__, Slot([vars(value)], 0))] if hasattr(value, "__dict__") else []
            self._shared += [(kind.__name__, Slot([value()], 0))] if isinstance(value, weakref.ref) else []

    def _attributes(self, value: Any, depth: int, objects: int) -> None:
        if hasattr(value, "__dict__") and id(vars(value)) not in self._seen:
            self._seen[id(vars(value))] = len(self.description) - 1
            self._own(vars(value))
            self._items(vars(value), depth, objects)
        elif not member_slots(value):
            self._opaque(value, depth)
        for slot in member_slots(value):
            self._variable(slot, depth, slot.key, objects)

    def _opaque(self, value: Any, depth: int, content: Any = None) -> None:
        self._foreign = True
        self.identities.append((len(self.description), value))
        self.description.append((depth, "", content))

    def _own(self, value: Any) -> None:
        if not self._is_shared:
            self.cloneable.add(id(value))


_FUNCTION = types.FunctionType
_OPAQUE = (types.ModuleType, logging.Logger)
_OPAQUE_HOMES = ("sdgraph.runtime", "torch._dynamo", "torch.fx.graph.", "threading")


def is_plain_tensor(tensor: Tensor) -> bool:
    kind = type(tensor)
    is_known = kind in (Tensor, nn.Parameter) or stock.package_of(kind) in stock.trusted
    return is_known and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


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
    if isinstance(value, (nn.Module, types.SimpleNamespace, dict, list, deque)):
        return True
    is_python = all(
        base is object or "__module__" in vars(base) and "__new__" not in vars(base) for base in kind.__mro__
    )
    return is_python and not hasattr(kind, "__del__") and bool(hasattr(value, "__dict__") or member_slots(value))

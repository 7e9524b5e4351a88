"""A copy of a module or function that shares no Python state with it, and has no weights of its own."""

from __future__ import annotations

import functools
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from . import hooks, libraries
from .slots import MISSING, Slot, cell_slots, global_names, member_slots
from .snapshot import PLAIN, Snapshot, wrapped_parts


class Clone:
    """`root` is the copy. It holds `tensors` in place of the original's tensors."""

    def __init__(self, original: Snapshot | Clone, tensors: Sequence[Tensor], scalars: Sequence[Any]) -> None:
        """`scalars` has a value for each of the original's `scalar_slots`, and may have more."""
        self._wanted: set[int] = original.cloneable
        self._in_tuples: dict[int, dict[int, Any]] = {}  # the scalars that can't be set later, by their tuple's id
        for slot, value in zip(original.scalar_slots, scalars, strict=False):
            if type(slot.holder) is tuple:
                self._in_tuples.setdefault(id(slot.holder), {})[slot.key] = value
        # A weight whose attributes are to be cloned needs another Python object, over the same memory.
        with_attributes = [index for index, old in enumerate(original.tensors) if id(vars(old)) in self._wanted]
        tensors = list(tensors)
        self.tensors: list[Tensor] = tensors
        for index in with_attributes:
            tensors[index] = Tensor._make_subclass(type(tensors[index]), tensors[index])
        self._made: dict[int, Any] = {id(old): new for old, new in zip(original.tensors, tensors, strict=True)}
        for index in with_attributes:
            attributes = self._made[id(vars(original.tensors[index]))] = vars(tensors[index])
            attributes.update({name: self._clone(item) for name, item in vars(original.tensors[index]).items()})
        self.root: Any = self._clone(original.root)
        self.callables: Sequence[Any] = list(map(self._clone, original.callables))
        slots: list[Slot] = original.scalar_slots
        self.scalar_slots: list[Slot] = [slot._replace(holder=self._made[id(slot.holder)]) for slot in slots]
        slots = original.input_weights
        self.input_weights: list[Slot] = [slot._replace(holder=self._made[id(slot.holder)]) for slot in slots]
        self.cloneable: set[int] = set(map(id, self._made.values()))
        self.set_input_weights([None] * len(slots))

    def set_input_weights(self, weights: Sequence[Tensor | None]) -> None:
        for slot, weight in zip(self.input_weights, weights, strict=True):
            slot.set(weight)

    def set_scalars(self, scalars: Sequence[Any]) -> None:
        for slot, value in zip(self.scalar_slots, scalars, strict=False):
            if type(slot.holder) is not tuple:
                slot.set(value)

    def can_take(self, scalars: Sequence[Any]) -> bool:
        pairs = zip(self.scalar_slots, scalars, strict=False)
        return all(type(slot.holder) is not tuple or slot.get() is value for slot, value in pairs)

    def _clone(self, value: Any) -> Any:
        if isinstance(value, PLAIN):
            return value
        if id(value) in self._made:
            return self._made[id(value)]
        if isinstance(value, (tuple, frozenset)):
            items = list(map(self._clone, value))
            if scalars := self._in_tuples.get(id(value)):
                self._made[id(value)] = tuple(scalars.get(index, item) for index, item in enumerate(items))
                return self._made[id(value)]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            base: Any = tuple if isinstance(value, tuple) else frozenset
            return base.__new__(type(value), items)
        if (parts := wrapped_parts(value)) is not None:
            return _rewrapped(value, *map(self._clone, parts))
        if isinstance(value, types.BuiltinFunctionType) and id(value.__self__) in self._wanted:
            return getattr(self._clone(value.__self__), value.__name__)
        if id(value) not in self._wanted:
            return value
        return self._function(value) if isinstance(value, types.FunctionType) else self._object(value)

    def _object(self, value: Any) -> Any:
        bases = (OrderedDict, defaultdict, dict, list, set, deque, types.SimpleNamespace, object)
        base: Any = next(base for base in bases if isinstance(value, base))
        new = self._made[id(value)] = base.__new__(type(value))
        if base is defaultdict:
            new.default_factory = value.default_factory
        if isinstance(value, dict):
            for key, item in list(value.items()):
                base.__setitem__(new, self._clone(key), self._clone(item))
        elif base in (list, set, deque):
            base.__init__(new, [self._clone(item) for item in list(value)], *([value.maxlen] if base is deque else []))
        if type(value) is not OrderedDict and hasattr(value, "__dict__"):
            self._made[id(vars(value))] = vars(new)
            vars(new).update({name: self._clone(item) for name, item in list(vars(value).items())})
        for slot in member_slots(value):
            self._copy_slot(slot, slot._replace(holder=new))
        return new

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        cells = [slot for _, slot in cell_slots(function)]
        is_user_code, names = libraries.is_user_code(function), function.__globals__
        if not (cells or is_user_code):
            return hooks.for_clone(function)
        unfilled = [slot for slot in cells if id(slot.holder) not in self._made]
        closure = tuple(self._once(slot.holder, types.CellType) for slot in cells)
        own_names = self._once(names, names.copy) if is_user_code else names
        new = self._made[id(function)] = types.FunctionType(function.__code__, own_names, closure=closure)
        new.__defaults__, new.__kwdefaults__ = self._clone(function.__defaults__), self._clone(function.__kwdefaults__)
        new.__dict__ = self._clone(vars(function))
        for slot in unfilled:
            self._copy_slot(slot, slot._replace(holder=self._made[id(slot.holder)]))
        for name in global_names(function.__code__) if is_user_code else ():
            self._copy_slot(Slot(names, name), Slot(own_names, name))
        return new

    def _once(self, original: Any, make: Callable[[], Any]) -> Any:
        if id(original) not in self._made:
            self._made[id(original)] = make()
        return self._made[id(original)]

    def _copy_slot(self, old: Slot, new: Slot) -> None:
        if (value := old.get()) is not MISSING:
            new.set(self._clone(value))


def _rewrapped(wrapper: Any, *parts: Any) -> Any:
    if isinstance(wrapper, types.MethodType):
        return types.MethodType(parts[1], parts[0])
    if isinstance(wrapper, functools.partial):
        partial = functools.partial(parts[0], *parts[1])
        partial.__setstate__((parts[0], parts[1], parts[2], vars(wrapper)))  # type: ignore[attr-defined]
        return partial
    return wrapper if isinstance(wrapper, property) else parts[0]

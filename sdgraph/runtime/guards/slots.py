"""A Slot is where Python keeps a value: a dict's item, an attribute, or a closure's cell."""

import dis
import functools
import types
from typing import Any, NamedTuple

MISSING = ...


class Slot(NamedTuple):
    holder: Any
    key: Any
    is_attribute: bool = False

    def get(self) -> Any:
        try:
            return getattr(self.holder, self.key) if self.is_attribute else self.holder[self.key]
        except (LookupError, AttributeError, ValueError):  # an empty cell raises ValueError
            return MISSING

    def set(self, value: Any) -> None:
        if self.is_attribute:
            object.__setattr__(self.holder, self.key, value)
        else:
            self.holder[self.key] = value


def cell_slots(function: types.FunctionType) -> list[tuple[str, Slot]]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return [(name, Slot(cell, "cell_contents", True)) for name, cell in cells]


def member_slots(value: Any) -> list[Slot]:
    """The attributes that an object's class declares in `__slots__`."""
    kind: Any = type(value)
    return [Slot(value, name, True) for name in _members(kind)]


@functools.lru_cache(maxsize=4096)
def _members(kind: type) -> list[str]:
    owners = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for owner in owners for name, value in owner.items() if isinstance(value, types.MemberDescriptorType)]


@functools.lru_cache(maxsize=4096)
def global_names(code: types.CodeType) -> list[str]:
    """The global variables that the code reads or writes."""
    operations = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL")
    own = [step.argval for step in dis.get_instructions(code) if step.opname in operations]
    return list(dict.fromkeys([*own, *(name for inner in _nested(code) for name in global_names(inner))]))


def all_names(code: types.CodeType) -> list[str]:
    """The names of the global variables and of the attributes that the code uses."""
    return list(dict.fromkeys([*code.co_names, *(name for inner in _nested(code) for name in all_names(inner))]))


def _nested(code: types.CodeType) -> list[types.CodeType]:
    return [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]

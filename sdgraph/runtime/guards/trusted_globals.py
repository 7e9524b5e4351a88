"""Watches the global variables that a trusted package's code has used, such as its choice of attention function.

A package is trusted if it was given to `sdgraph.trust`. For other code, sdgraph looks for changes in all that the
globals can reach. In ComfyUI that would be every loaded model. So for a trusted package, sdgraph records which
functions run during a trace, and compares only the variables that those name.
"""

import argparse
import contextlib
import dis
import functools
import sys
import types
from collections.abc import Iterator
from itertools import repeat
from operator import is_
from typing import Any

from . import libraries
from .slots import MISSING, all_names, cell_slots, global_names
from .snapshot import PLAIN

# From a variable's path, such as "comfy.ops:run_every_op" or "comfy.cli_args:args:fast", to a description of its value.
Variables = dict[str, str]
_Ran = dict[types.CodeType, dict[str, Any]]  # each function's code, and its globals

_SETTINGS = (argparse.Namespace, types.SimpleNamespace)
_MOST_ITEMS = 64


@contextlib.contextmanager
def recording_functions() -> Iterator[_Ran]:
    """Collect the functions that this thread runs. With no trusted package, nothing is collected."""
    ran: _Ran = {}
    if not libraries.trusted:
        yield ran
        return
    debugger = sys.gettrace()

    def on_call(frame: types.FrameType, event: str, argument: Any) -> None:
        ran[frame.f_code] = frame.f_globals

    try:
        sys.settrace(on_call)
        yield ran
    finally:
        sys.settrace(debugger)


def variables_used_by(ran: _Ran) -> Variables:
    """A variable that the traced code assigns to is left out. It is that code's own state, such as a cache."""
    used, written = set[str](), set[str]()
    for code, names in ran.items():
        if (module := str(names.get("__name__"))).partition(".")[0] in libraries.trusted and module in sys.modules:
            written |= {f"{module}:{name}" for name in _written_names(code)}
            used |= set(_paths_in(module, global_names(code), all_names(code), set()))
    return {path: _describe(_slot_value(path)) for path in sorted(used - written)}


def foreign_function_among(variables: Variables, ran: _Ran) -> str | None:
    """Name a variable that holds another package's function which ran, or a partial, which may have.

    Nothing watches such a function's state, so a graph that contains it must not be replayed.
    """
    for path in variables:
        value = _slot_value(path)
        if libraries.is_user_function(value) and (isinstance(value, functools.partial) or _code_of(value) in ran):
            return path.replace(":", ".")
    return None


def are_current(variables: Variables) -> bool:
    return all(_describe(_slot_value(path)) == description for path, description in variables.items())


class VariableWatcher:
    """Compares one module's variables on every call, without running Python for each of them."""

    def __init__(self) -> None:
        self.variables: Variables = {}
        self._read()

    def add(self, variables: Variables) -> None:
        if not variables.keys() <= self.variables.keys():
            self.variables = variables | self.variables
            self._read()

    def changed(self) -> str | None:
        if all(map(is_, map(dict.get, self._holders, self._keys, repeat(MISSING)), self._values)):
            return None
        for path, description in self.variables.items():
            if _describe(_slot_value(path)) != description:
                return path.replace(":", ".")
        self._read()
        return None

    def _read(self) -> None:
        slots = list(map(_slot, self.variables))
        self._holders, self._keys = [holder for holder, _ in slots], [key for _, key in slots]
        is_current = are_current(self.variables)  # otherwise `changed` must take its slow path
        self._values = [holder.get(key, MISSING) if is_current else object() for holder, key in slots]


def _paths_in(module: str, wanted: list[str], attributes: list[str], seen: set[str]) -> Iterator[str]:
    """Follow uses such as `comfy.model_management.in_training`, by trying each attribute's name on each module."""
    namespace = vars(sys.modules[module])
    for name in filter(namespace.__contains__, wanted):
        value = namespace[name]
        if not isinstance(value, types.ModuleType):
            yield f"{module}:{name}"
            yield from (f"{module}:{name}:{key}" for key in attributes if _has_setting(value, key))
        elif libraries.package_of(value) in libraries.trusted and value.__name__ not in seen:
            seen.add(value.__name__)
            yield from _paths_in(value.__name__, attributes, attributes, seen)


def _has_setting(value: Any, key: str) -> bool:
    return isinstance(value, _SETTINGS) and key in vars(value)


def _slot(path: str) -> tuple[dict[str, Any], str]:
    module, *settings, key = path.split(":")
    holder = getattr(sys.modules.get(module), "__dict__", {})
    return (getattr(holder.get(settings[0]), "__dict__", {}) if settings else holder), key


def _slot_value(path: str) -> Any:
    holder, key = _slot(path)
    return holder.get(key, MISSING)


def _describe(value: Any, depth: int = 2) -> str:
    """The description is the same in another process. Of a dict or another object it gives only the type."""
    if isinstance(value, PLAIN):
        return repr(value)
    if depth and type(value) in (tuple, frozenset, set) and len(value) <= _MOST_ITEMS:
        items = [_describe(item, depth - 1) for item in value]
        return repr(items if type(value) is tuple else sorted(items))
    if isinstance(value, (type, types.FunctionType)):
        defined_in = libraries.package_of(value), getattr(_code_of(value), "co_firstlineno", None)
        cells = cell_slots(value) if depth and isinstance(value, types.FunctionType) else ()
        closure = [_describe(slot.get(), depth - 1) for _, slot in cells]
        return f"{value.__module__}.{value.__qualname__} {defined_in} {closure}"
    return type(value).__qualname__


def _code_of(value: Any) -> Any:
    return getattr(value, "__code__", None)


@functools.lru_cache(maxsize=4096)
def _written_names(code: types.CodeType) -> list[str]:
    return [step.argval for step in dis.get_instructions(code) if step.opname == "STORE_GLOBAL"]

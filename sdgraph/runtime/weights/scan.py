"""Finds everything that a module or function can read: weights, submodules, attributes, closures."""

from __future__ import annotations

import enum
import functools
import logging
import os
import sys
import types
from typing import Any

import torch
from torch import Tensor, nn

_LIBRARIES = frozenset({"torch", "diffusers", "transformers", "sdgraph"})
_UNEXPLORED = {*_LIBRARIES, "peft", "accelerate", "numpy", *sys.stdlib_module_names}
_LIBRARY_HELPERS = {"None", "huggingface_hub", "kernels", "typing_extensions"}  # their decorators are imported all over
_PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device, range)
_PROVENANCE = ("_name_or_path", "name_or_path", "_commit_hash", "_use_default_values")  # differ between fine-tunes
_OBJECT_DEPTH = 3
_LARGEST_CONTAINER = 10_000


_trusted: set[str] = set()
_trusted_attributes: set[str] = set()


def trust(package: str, attributes: tuple[str, ...]) -> None:
    """Overlook a package's patches, hooks and parameter classes, and the attributes that it leaves on modules."""
    _trusted.add(package)
    _UNEXPLORED.add(package)
    _trusted_attributes.update(attributes)


def _package(thing: Any) -> str:
    home = thing.__globals__.get("__name__") if isinstance(thing, types.FunctionType) else thing.__module__
    return str(home).partition(".")[0]


def _is_foreign_function(value: Any) -> bool:
    if isinstance(value, (types.FunctionType, types.BuiltinFunctionType)):
        return _package(value) not in _UNEXPLORED | _LIBRARY_HELPERS
    return isinstance(value, (functools.partial, functools.partialmethod))


def _shapes_results(name: Any, value: Any) -> bool:
    if name in _PROVENANCE or name in _trusted_attributes:
        return False
    return not (isinstance(value, types.FunctionType) and _package(value) in _trusted)


def _is_stock(kind: type) -> bool:
    """Whether a class is a library's, with nothing patched into it or into the file that defines it."""
    if _package(kind) not in _LIBRARIES:
        return False
    homes = [vars(sys.modules[kind.__module__]), *map(vars, kind.__mro__)]
    return not any(_is_foreign_function(value) for home in homes for value in list(home.values()))


class Scan:
    """One scan. `description` holds all that shapes the computation, and none of the weights' values."""

    def __init__(self, root: Any) -> None:
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []  # outermost ones only
        self.dicts: list[dict[Any, Any]] = []
        self.sequences: list[Any] = []
        self.cells: list[types.CellType] = []
        self.globals: list[tuple[dict[str, Any], str]] = []
        self.description: list[Any] = []
        self.identities: list[Any] = []  # things told apart only by being the same object
        self._classes: dict[type, None] = {}
        self._foreign = False
        self._seen: dict[int, int] = {}
        self._visit(root, 0, inside_module=False)

    def stock_sources(self) -> list[Any] | None:
        """Name the source files behind the scan, or return None if anything is not stock library code."""
        hooked = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
        patched = any(map(_is_foreign_function, vars(nn.functional).values()))
        if self._foreign or hooked or patched or not all(map(_is_stock, self._classes)):
            return None
        files = sorted({str(sys.modules[kind.__module__].__file__) for kind in self._classes})
        # One library function may have been put in another's place, as in `F.gelu = F.silu`.
        forwards = [getattr(getattr(kind, "forward", None), "__qualname__", None) for kind in self._classes]
        functions = [getattr(value, "__name__", None) for value in vars(nn.functional).values() if callable(value)]
        return [[(os.path.basename(file), os.path.getsize(file)) for file in files], forwards, functions]

    def _visit(self, value: Any, depth: int, inside_module: bool) -> None:
        if isinstance(value, _PLAIN):
            self.description.append(repr(value))
            return
        if id(value) in self._seen:
            self.description.append(self._seen[id(value)])
            return
        if not isinstance(value, (tuple, types.MethodType)):  # short-lived, so their ids recur
            self._seen[id(value)] = len(self._seen)
        is_wrapped = isinstance(value, nn.Parameter) and _package(type(value)) in _trusted
        kind = nn.Parameter if is_wrapped else type(value)
        self.description.append(kind.__qualname__)
        if isinstance(value, Tensor):
            self.tensors.append(value)
            self.identities.append(value)
            self.description.append((tuple(value.shape), str(value.dtype), str(value.device)))
            self._foreign |= kind not in (Tensor, nn.Parameter)
            return
        if isinstance(value, nn.Module) and not inside_module:
            self.modules.append(value)
        is_module = isinstance(value, nn.Module)
        is_object = hasattr(value, "__dict__") and not (is_module or isinstance(value, dict))
        for child in self._children(value, depth):
            self._visit(child, 0 if is_module else depth + is_object, inside_module or is_module)

    def _children(self, value: Any, depth: int) -> list[Any]:
        if isinstance(value, (dict, list, tuple, set, frozenset)) and len(value) <= _LARGEST_CONTAINER:
            return self._items(value)
        if isinstance(value, types.MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if hasattr(type(value), "sdgraph_target"):  # another wrapped stage
            return [value.sdgraph_target]
        self.identities.append(value)
        if isinstance(value, (types.FunctionType, types.BuiltinFunctionType, type)):
            self.description.append(f"{value.__module__}.{value.__qualname__}")
            self._foreign |= _package(value) not in _LIBRARIES or "<" in value.__qualname__
            return self._variables(value) if isinstance(value, types.FunctionType) else []
        self._classes[type(value)] = None
        if depth >= _OBJECT_DEPTH or not hasattr(value, "__dict__") or isinstance(value, _OPAQUE):
            self._foreign = True
            return []
        own_code = getattr(type(value), "forward", None) or type(value).__call__
        return [vars(value), *([own_code] if _is_foreign_function(own_code) else [])]

    def _items(self, container: Any) -> list[Any]:
        if isinstance(container, dict):
            self.dicts.append(container)
            return [part for pair in container.items() if _shapes_results(*pair) for part in pair]
        if isinstance(container, (list, set)):
            self.sequences.append(container)
        self.description.append(len(container))
        return sorted(container, key=repr) if isinstance(container, (set, frozenset)) else list(container)

    def _variables(self, function: types.FunctionType) -> list[Any]:
        if _package(function) in _UNEXPLORED:
            return [function.__wrapped__] if hasattr(function, "__wrapped__") else []
        cells = [cell for cell in function.__closure__ or () if cell != types.CellType()]
        names = [name for name in _global_names(function.__code__) if name in function.__globals__]
        self.cells += cells
        self.globals += [(function.__globals__, name) for name in names]
        values = [cell.cell_contents for cell in cells] + [function.__globals__[name] for name in names]
        return [*values, function.__defaults__, function.__kwdefaults__]


_OPAQUE = (types.ModuleType, logging.Logger)


def _global_names(code: types.CodeType) -> list[str]:
    nested = [name for inner in code.co_consts if isinstance(inner, types.CodeType) for name in _global_names(inner)]
    return list(dict.fromkeys([*code.co_names, *nested]))

"""Tells the libraries' own code, which is known by its version, from foreign code, which may do anything."""

from __future__ import annotations

import functools
import os
import sys
import types
from collections.abc import Iterable
from typing import Any

from torch import nn

LIBRARIES = frozenset({"torch", "diffusers", "transformers", "sdgraph"})
_HELPERS = {"None", "huggingface_hub", "kernels", "typing_extensions"}  # their decorators are imported all over
# Their global variables and class attributes are not looked at.
_known = {*LIBRARIES, *_HELPERS, "peft", "accelerate", "numpy", *sys.stdlib_module_names}

trusted: set[str] = set()
# These differ between fine-tunes.
_overlooked_names = {"_name_or_path", "name_or_path", "_commit_hash", "_use_default_values"}


def trust(package: str, attributes: tuple[str, ...]) -> None:
    """Overlook a package's patches, hooks and parameter classes, and the attributes that it leaves on modules."""
    trusted.add(package)
    _known.add(package)
    _overlooked_names.update(attributes)


def is_overlooked(name: object, value: Any) -> bool:
    if name == "_diffusers_hook":  # a pipeline leaves an empty registry on its transformer
        return not getattr(value, "hooks", True)
    if isinstance(name, str) and name.startswith("_dynamo"):  # torch.compile marks the tensors that it is given
        return True
    return name in _overlooked_names or (type(value) is types.FunctionType and package_of(value) in trusted)


def package_of(thing: Any) -> str:
    if isinstance(thing, types.ModuleType):
        return thing.__name__.partition(".")[0]
    home = thing.__globals__.get("__name__") if isinstance(thing, types.FunctionType) else thing.__module__
    return str(home).partition(".")[0]


def is_known_package(name: str) -> bool:
    return name in _known


def is_foreign(thing: Any) -> bool:
    """Takes a function, a class or a Python module."""
    if isinstance(thing, types.FunctionType) and "__name__" not in thing.__globals__:  # made by exec
        return True
    return package_of(thing) not in _known


def is_foreign_function(value: Any) -> bool:
    if isinstance(value, (types.FunctionType, types.BuiltinFunctionType)):
        return package_of(value) not in _known
    return isinstance(value, (functools.partial, functools.partialmethod))


def stock_sources(classes: Iterable[type]) -> list[Any] | None:
    """Name the source files behind these classes, or return None if anything is not stock library code."""
    if any(map(is_foreign_function, vars(nn.functional).values())) or not all(map(_is_stock, classes)):
        return None
    files = sorted({str(sys.modules[kind.__module__].__file__) for kind in classes})
    # One library function may have been put in another's place, as in `F.gelu = F.silu`.
    forwards = [getattr(getattr(kind, "forward", None), "__qualname__", None) for kind in classes]
    functions = [getattr(value, "__name__", None) for value in vars(nn.functional).values() if callable(value)]
    return [[(os.path.basename(file), os.path.getsize(file)) for file in files], forwards, functions]


def _is_stock(kind: type) -> bool:
    """Whether a class is a library's, with nothing patched into it or into the file that defines it."""
    if package_of(kind) not in LIBRARIES:
        return False
    homes = [vars(sys.modules[kind.__module__]), *map(vars, kind.__mro__)]
    return not any(is_foreign_function(value) for home in homes for value in list(home.values()))

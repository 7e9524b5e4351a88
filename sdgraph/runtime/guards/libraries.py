"""What sdgraph knows about the libraries. Their code is identified by its version; user code may do anything."""

import functools
import itertools
import os
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

LIBRARIES = {"torch", "diffusers", "transformers", "sdgraph"}  # `trust` adds to these
_HELPERS = {"None", "huggingface_hub", "kernels", "typing_extensions"}  # the libraries use their decorators
# A snapshot doesn't visit the global variables and class attributes of these packages.
_known = {*LIBRARIES, *_HELPERS, "peft", "accelerate", "numpy", "einops", *sys.stdlib_module_names}

trusted: set[str] = set()  # the packages that were given to `trust`
overlooked_packages: set[str] = set()
# These attributes differ between fine-tunes, and change no result.
_overlooked_names = {"_name_or_path", "name_or_path", "_commit_hash", "_use_default_values"}
# A module's hooks for the backward pass and for its state dict don't run in a call without gradients.
_overlooked_names |= {name for name in vars(nn.Module()) if "backward" in name or "state_dict" in name}


def trust(package: str) -> None:
    """Treat a package as a library: its code has no side effects that matter, and its files identify it."""
    for packages in (trusted, LIBRARIES, _known):
        packages.add(package)


def overlook(package: str, attributes: tuple[str, ...]) -> None:
    """Overlook a package's patches, hooks and parameter classes, and the attributes that it leaves on modules."""
    overlooked_packages.add(package)
    _known.add(package)
    _overlooked_names.update(attributes)


def is_overlooked(name: object, value: Any) -> bool:
    if name == "_diffusers_hook":  # a pipeline leaves an empty registry on its transformer
        return not getattr(value, "hooks", True)
    if isinstance(name, str) and name.startswith("_dynamo"):  # torch.compile marks the tensors that it is given
        return True
    return name in _overlooked_names or (type(value) is types.FunctionType and package_of(value) in overlooked_packages)


def is_training(module: nn.Module) -> bool:
    """transformers wraps some functions in modules that it doesn't register, so `eval` never reaches those."""
    if any(package_of(base) in trusted for base in type(module).__mro__):  # ComfyUI never calls `eval` on some models
        return False
    return getattr(module, "training", False) and not type(module).__qualname__.startswith("_create_func_module.")


def package_of(thing: Any) -> str:
    if isinstance(thing, types.ModuleType):
        return thing.__name__.partition(".")[0]
    module = thing.__globals__.get("__name__") if isinstance(thing, types.FunctionType) else thing.__module__
    return str(module).partition(".")[0]


def is_known_package(name: str) -> bool:
    return name in _known


def is_user_code(thing: Any) -> bool:
    """`thing` is a function, a class or a Python module."""
    if isinstance(thing, types.FunctionType) and "__name__" not in thing.__globals__:  # made by exec
        return True
    return package_of(thing) not in _known


def is_user_function(value: Any) -> bool:
    if isinstance(value, (types.FunctionType, types.BuiltinFunctionType)):
        return package_of(value) not in _known
    return isinstance(value, (functools.partial, functools.partialmethod))


def library_sources(classes: Iterable[type]) -> list[Any] | None:
    """Name the source files behind these classes, or return None if anything is not unpatched library code."""
    if any(map(is_user_function, vars(nn.functional).values())) or not all(map(_is_unpatched, classes)):
        return None
    files = sorted({str(sys.modules[kind.__module__].__file__) for kind in classes})
    # One library function may have been put in another's place, as in `F.gelu = F.silu`.
    forwards = [getattr(getattr(kind, "forward", None), "__qualname__", None) for kind in classes]
    functions = [getattr(value, "__name__", None) for value in vars(nn.functional).values() if callable(value)]
    sources = [[(os.path.basename(file), os.path.getsize(file)) for file in files], forwards, functions]
    uses_trusted_code = any(package_of(kind) in trusted for kind in classes)
    return [*sources, sorted(map(_hash_of_sources, trusted))] if uses_trusted_code else sources


@functools.cache
def _hash_of_sources(package: str) -> str:
    """People update a package such as ComfyUI with git, which changes its code and not its version."""
    module, hashed = sys.modules[package], xxhash.xxh3_64()
    # A namespace package lists its folder once for each time that its parent is on sys.path.
    folders = {Path(folder).resolve() for folder in getattr(module, "__path__", ())}
    files = sorted(file for folder in folders for file in folder.rglob("*.py"))
    for file in files or [Path(str(module.__file__))]:
        hashed.update(file.read_bytes())
    return hashed.hexdigest()


def _is_unpatched(kind: type) -> bool:
    """Whether a class is a library's, with nothing patched into it or into the file that defines it."""
    if package_of(kind) not in LIBRARIES:
        return False
    namespaces: list[Any] = list(map(vars, kind.__mro__))
    if package_of(kind) not in trusted:  # a trace records the variables that it uses of a trusted package
        namespaces.append(vars(sys.modules[kind.__module__]))
    return not any(is_user_function(value) for names in namespaces for value in list(names.values()))


def hidden_state_reader(value: Any) -> Callable[[], object] | None:
    """For a random generator or an iterator, return a function whose result changes when the object is used."""
    if isinstance(value, torch.Generator):
        return lambda: value.get_state().tolist()
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate
    if isinstance(value, np.random.Generator):
        return lambda: repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return lambda: repr(value.get_state())
    if isinstance(value, (itertools.count, bytearray)):
        return value.__repr__
    if isinstance(value, (Iterator, random.SystemRandom)):
        return object  # its state can't be read, and no two results of `object()` are equal
    return None


def global_generator_reader(module: types.ModuleType, names: list[str]) -> Callable[[], object] | None:
    """Like `hidden_state_reader`, for the generator of `random` or numpy. `names` are those that the code uses."""
    if module is random:
        return random.getstate
    if module is np.random or (module is np and "random" in names):
        return lambda: repr(np.random.get_state())
    return None

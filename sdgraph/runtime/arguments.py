"""What a module does with its arguments: which options it reads, and which tensors it writes to.

A host such as ComfyUI passes every block a dict of options, with request ids, callbacks and the whole noise schedule.
A block reads few of them. So a call's signature, which is the key of its graph, has only the options that the module
was seen to read. The copy of the module that is traced gets a proxy for each other option (`guards/unread.py`). If the
code uses a proxy, that call is answered eagerly, and later signatures include the option.

A callable argument selects a graph by its identity (`variants.py`). Its closure and globals are checked for changes on
every call, as the module's own are.
"""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Hashable
from typing import Any

from sdgraph.host.disk_cache import DiskCache, digest

from .guards import libraries
from .guards.snapshot import PLAIN
from .signature import Leaf, MaskedArguments

# A proxy can't notice `is None` or `is True`. Strings seldom vary, and a float is an input of the graph anyway.
_ALWAYS_READ = (type(None), bool, str, float)
_PLAIN_KEYS = (*PLAIN, tuple)


class ArgumentUse:
    """What has been learned about one module's arguments, or about those of all the blocks of one class."""

    def __init__(self, disk: DiskCache | None = None, kind: type = object) -> None:
        """With `disk`, later processes start from what this one learns about the class `kind`.

        A stale entry can only make a signature more specific than it needs to be, so the class's name is key enough.
        """
        self._disk, self._name = disk, f"{kind.__module__}.{kind.__qualname__}"
        stored = disk and disk.read_json("arguments", digest(self._name), _parse)
        # The paths of the options that are read, and the positions of the argument tensors that are written to.
        self.options, self.written = stored or (set[str](), set[int]())

    def add(self, options: list[str], written: list[int]) -> None:
        self.options, self.written = self.options | set(options), self.written | set(written)
        if self._disk:
            data = [sorted(self.options), sorted(self.written)]
            self._disk.write_json("arguments", digest(self._name), data, self._name)


def _parse(data: Any) -> tuple[set[str], set[int]]:
    return set(map(str, data[0])), set(map(int, data[1]))


class OptionMask:
    """Replaces the unread options and the callables among one module's arguments with leaves of a tree spec."""

    def __init__(self, use: ArgumentUse) -> None:
        self.use = use
        self.is_active = False  # the dispatcher sets it at the first call with a callable, or with an object in a dict
        # Options that only this block reads, such as a patch for its attention. They would cost its siblings a trace.
        self._own_options: set[str] = set()

    def would_hide(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        masked = self.apply(args, kwargs)
        return bool(masked.callables or masked.unread)

    def learn(self, paths: list[str], masked: MaskedArguments) -> None:
        involves_user_code = any(map(is_users_callable, masked.callables))
        for path in paths:
            value = masked.unread[path]
            if involves_user_code or any(map(is_users_callable, value if type(value) in (list, tuple) else [value])):
                self._own_options.add(path)
            else:
                self.use.add([path], [])

    def apply(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> MaskedArguments:
        masking = _Masking(self.use.options | self._own_options if self._own_options else self.use.options)
        masked = masking.result
        masked.args = tuple([masking.argument(value, f"{index}") for index, value in enumerate(args)])
        masked.kwargs = {name: masking.argument(value, name) for name, value in kwargs.items()}
        return masked


class _Masking:
    def __init__(self, read: set[str]) -> None:
        self._read, self.result = read, MaskedArguments()
        self._first_paths: dict[int, str] = {}  # by the id of an argument or an option

    def argument(self, value: Any, path: str) -> Any:
        kind = type(value)
        self._first_paths.setdefault(id(value), path)
        if kind is dict and all(isinstance(key, _PLAIN_KEYS) for key in value):
            copy: Any = {key: self._option(item, f"{path}[{key!r}]") for key, item in value.items()}
        elif kind in (list, tuple):
            copy = kind([self.argument(item, f"{path}[{index}]") for index, item in enumerate(value)])
        elif callable(value) and not isinstance(value, type) and not dataclasses.is_dataclass(value):
            self.result.callables.append(value)
            return Leaf(("callable", len(self.result.callables) - 1))
        else:
            return value
        self.result.originals[id(copy)] = value
        return copy

    def _option(self, value: Any, path: str) -> Any:
        if type(value) in _ALWAYS_READ or path in self._read or _is_compared_by_identity(value):
            return self.argument(value, path)
        self.result.unread[path] = value
        # A proxy can't notice `type(value)` or `value is other`. Code that asks so takes a wrong branch in the trace,
        # and the graph fails its check against eager. That check holds for later calls only if they would get the same
        # answers, so the signature has the value's type, its name, and the first argument that is the same object.
        identity: Hashable = None
        if not isinstance(value, (int, tuple)):
            name = getattr(value, "__qualname__", None) if callable(value) else None
            identity = name, self._first_paths.setdefault(id(value), path)
        return Leaf(("unread", path, type(value).__qualname__, identity))


def _is_compared_by_identity(value: Any) -> bool:
    """Code may test a sentinel, a dtype or an enum's member with `is`. Of the plain values, only ints get a proxy."""
    return type(value) is object or (isinstance(value, PLAIN) and type(value) is not int)


def is_users_callable(value: Any) -> bool:
    """Whether it is any callable but a library's plain function. Such a callable may hold state and tensors."""
    return callable(value) and (type(value) is not types.FunctionType or libraries.is_user_code(value))


def identity_of(value: Any) -> Hashable:
    """A bound method is a new object each time that it is looked up, so its parts stand for it."""
    if isinstance(value, types.MethodType):
        return id(value.__self__), id(value.__func__)
    return (id(value.__self__), value.__name__) if isinstance(value, types.BuiltinMethodType) else id(value)

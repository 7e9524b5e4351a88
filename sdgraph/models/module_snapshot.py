"""Saves and restores the Python state of a tree of modules. No tensor is copied."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn


def snapshot_modules(roots: Iterable[nn.Module]) -> Callable[[], None]:
    """Return a function that restores every module's attributes, submodules, and what its containers hold.

    PEFT adds and removes an adapter in many small edits of these, and can't undo a part of them.
    """
    containers: list[Any] = []
    for module in (module for root in roots for module in root.modules()):
        containers += [vars(module), *(value for value in vars(module).values() if _is_editable(value))]
    saved = [(container, copy.copy(container)) for container in containers]

    def restore() -> None:
        for container, contents in saved:
            if isinstance(container, list):
                container[:] = contents
                continue
            for key in [key for key in container if key not in contents]:
                (container.remove if isinstance(container, set) else container.pop)(key)
            container.update(contents)

    return restore


def _is_editable(value: Any) -> bool:
    return type(value).__module__ in ("builtins", "collections") and isinstance(value, (dict, list, set))

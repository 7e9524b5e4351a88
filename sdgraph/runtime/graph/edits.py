"""What a call does to the lists, dicts and dataclasses among its arguments. A replay does it again."""

from __future__ import annotations

import dataclasses
from typing import Any

from . import structure

# A container's place among the arguments', and its new contents. A key that stands alone has kept its item.
Edits = list[tuple[int, list[tuple[Any, ...]]]]


class SideEffectError(RuntimeError):
    """A call does something that a replay wouldn't. If it `may_settle`, a later one may not."""

    def __init__(self, effect: str, may_settle: bool = False) -> None:
        super().__init__(f"the call {effect}")
        self.may_settle = may_settle


class Editor:
    """Make it before the call."""

    def __init__(self, arguments: Any) -> None:
        self._containers = _containers(arguments)
        self._before = list(map(structure.contents, self._containers))

    def edits(self) -> Edits:
        found: Edits = []
        for place, (before, container) in enumerate(zip(self._before, self._containers, strict=True)):
            after, kept = structure.contents(container), {(key, id(item)) for key, item in before}
            if not _same(before, after):
                found.append((place, [(key,) if (key, id(item)) in kept else (key, item) for key, item in after]))
        return found

    def require_repeatable(self, result: Any, edits: Edits) -> None:
        """A replay builds new containers, so it can't keep one that stands in two places as one."""
        known = [*self._containers, *_containers((result, edits))]
        if edits and len(set(map(id, known))) < len(known):
            raise SideEffectError("edits its arguments, one of whose containers is kept in two places")


def apply(edits: Edits, containers: list[Any]) -> None:
    for place, contents in edits:
        container = containers[place]
        old = dict(structure.contents(container))
        pairs = [(key, item[0] if item else old[key]) for key, *item in contents]
        if isinstance(container, list):
            container[:] = [item for _, item in pairs]
        elif isinstance(container, dict):
            container.clear()
            for key, item in pairs:
                container[key] = item
        else:
            assert dataclasses.is_dataclass(container)
            for name, item in pairs:
                object.__setattr__(container, name, item)


def _containers(value: Any) -> list[Any]:
    loose = structure.Loose()
    structure.flatten(value, [], loose)
    return loose.containers


def _same(left: list[tuple[Any, Any]], right: list[tuple[Any, Any]]) -> bool:
    pairs = zip(left, right, strict=False)
    return len(left) == len(right) and all(old[0] == new[0] and old[1] is new[1] for old, new in pairs)

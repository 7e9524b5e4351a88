"""Names what differs between two scans of one module."""

from __future__ import annotations

from itertools import zip_longest
from operator import is_
from typing import NamedTuple

from .scan import Scan


class Difference(NamedTuple):
    name: str
    fills_a_gap: bool = False  # as a cache that is made at first use does


def first_difference(before: Scan, after: Scan) -> Difference | None:
    if before.description == after.description:
        for name in before.library_code.keys() | after.library_code.keys():
            if before.library_code.get(name) != after.library_code.get(name):
                return Difference(name, fills_a_gap=name not in before.library_code)
        pairs = zip(before.identities, after.identities, strict=True)
        return next((Difference(after.name(new[0])) for old, new in pairs if not is_(old[1], new[1])), None)
    rows = zip_longest(before.description, after.description, fillvalue=(-1, None, None))
    row, old, new = next((row, old, new) for row, (old, new) in enumerate(rows) if old != new)
    if old[:2] == new[:2]:
        return Difference(after.name(row), fills_a_gap=old[2] == "None")
    if len(after.description) < len(before.description):
        return Difference(before.name(min(row, len(before.description) - 1)))
    row = min(row, len(after.description) - 1)
    parent = next((above for level, _, above in after.description[row::-1] if level < new[0]), None)
    return Difference(after.name(row), fills_a_gap=parent not in ("list", "deque", "set"))

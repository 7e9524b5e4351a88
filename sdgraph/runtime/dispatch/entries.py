"""One source's entries, and what a change of the source does to them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any

from sdgraph.reporting.report import StageRecord
from sdgraph.runtime.core.call import Call
from sdgraph.runtime.core.source import Source
from sdgraph.runtime.core.stage import describe_shapes
from sdgraph.runtime.graph import structure

from .cache import ProgramCache
from .entry import Entry
from .patience import Policy

_MOST_ENTRIES = 1000


class Entries:
    def __init__(self, source: Source, rungs: Callable[[], list[str]], programs: ProgramCache, policy: Policy) -> None:
        self._source, self.rungs, self._programs = source, rungs, programs
        self._policy = policy
        self._by_key: dict[Hashable, Entry] = {}
        self._outlines: dict[Hashable, structure.Outline] = {}  # the last one for each set of tensors
        self._said: set[str] = set()
        source.watch.on_new_structure, source.watch.on_cast = _weakly(self.start_over), _weakly(self._let_go)

    def of(self, call: Call) -> Entry:
        entry = self._by_key.get(call.key)
        if entry is None:
            entry = self.named(call.key, describe_shapes(call.inputs), self.rungs())
            if (before := self._outlines.get(call.layouts)) is not None:
                entry.changed = _differing_argument(before, call.outline)
            self._outlines[call.layouts] = call.outline
        return entry

    def named(self, key: Hashable, shape: str, rungs: list[str]) -> Entry:
        if key not in self._by_key:
            if len(self._by_key) >= _MOST_ENTRIES:
                oldest = min(self._by_key, key=lambda old: bool(self._by_key[old].captures))
                self._by_key.pop(oldest).close()
                self._outlines.clear()
            record = StageRecord(self._source.name, shape, self._source.device.name, rungs[0])
            self._programs.records.append(record)
            self._by_key[key] = Entry(record, rungs, self._said)
        return self._by_key[key]

    def start_over(self, changed: str) -> None:
        for entry in self._by_key.values():
            if entry.captures or entry.job:
                entry.changed = changed
            # A cache that is filled on some calls and read on others would be captured again and again.
            if entry.former_rungs or (entry.captures and entry.pause.attempts):
                entry.pause.extend(self._policy.capture)
                entry.record.eager_because = f"{changed} keeps changing"
            entry.rungs, entry.former_rungs = entry.former_rungs or entry.rungs, None
            entry.close()

    def drop(self, changed: str) -> None:
        """Let go of the programs, and of all that the source held."""
        self.start_over(changed)
        self._source.forget()

    def _let_go(self) -> None:
        """The source is being cast. If a call is under way, the next one will notice that."""
        lock: Any = self._source.device.lock
        if not lock._is_owned() and lock.acquire(blocking=False):
            try:
                self.drop("the weights' type or device")
            finally:
                lock.release()


def changed_number(entry: Entry, call: Call) -> str | None:
    """Name a number that the entry's last program is not valid for."""
    place = entry.captures[-1].stage.binding.misfit(call.numbers) if entry.captures else None
    if place is None:
        return None
    scan = call.source.watch.scan
    if place < len(scan.number_rows):
        return scan.name(scan.number_rows[place])
    return [name for name, leaf in structure.leaves(call.outline) if leaf[0] == "number"][place - len(scan.number_rows)]


def _differing_argument(before: structure.Outline, after: structure.Outline) -> str:
    old, new = dict(structure.leaves(before)), dict(structure.leaves(after))
    names = (name for name in (*new, *old) if old.get(name) != new.get(name))
    return next(names, "autocast, TF32, or which arguments are the same object")


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    """Without a cycle, weights are freed as soon as their last user is."""
    reference = weakref.WeakMethod(method)
    return lambda *arguments: (reference() or (lambda *_: None))(*arguments)

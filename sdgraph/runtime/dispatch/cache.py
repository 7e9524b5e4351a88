"""A runner's bounded set of live programs, and what it remembers of those that are gone."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable

from sdgraph.reporting.report import StageRecord
from sdgraph.runtime.core.source import Source

from .entry import Entry

_MOST_REMEMBERED = 1000

Key = tuple[int, Hashable]  # a source's serial number, and an input signature


def _close_if_idle(entry: Entry) -> bool:
    """Another thread may be replaying it, if it is on another device than the caller's."""
    lock = entry.stage.device.lock
    if not lock.acquire(blocking=False):
        return False
    try:
        entry.close()
    finally:
        lock.release()
    return True


class ProgramCache:
    def __init__(self, limit: int) -> None:
        self._limit, self._lock = limit, threading.RLock()
        self._live: OrderedDict[Key, Entry] = OrderedDict()
        self._history: dict[Key, tuple[StageRecord, list[str]]] = {}

    def get(self, key: Key) -> Entry | None:
        with self._lock:
            if key in self._live:
                self._live.move_to_end(key)
            return self._live.get(key)

    def remember(self, key: Key, record: StageRecord, rungs: list[str]) -> tuple[StageRecord, list[str]]:
        """Return the key's record and remaining rungs; those given, if it is new."""
        with self._lock:
            if key not in self._history and len(self._history) >= _MOST_REMEMBERED:
                del self._history[next(iter(self._history))]
            return self._history.setdefault(key, (record, rungs))

    def add(self, key: Key, entry: Entry) -> None:
        with self._lock:
            # Eviction comes first: freeing a device graph during a capture would cut that capture short.
            for old in list(self._live):
                if len(self._live) >= self._limit and _close_if_idle(self._live[old]):
                    del self._live[old]
            self._live[key] = entry

    def drop(self, source: Source) -> None:
        with self._lock:
            for key in [key for key in self._live if key[0] == source.serial]:
                self._live.pop(key).close()

    def close_all(self) -> None:
        with self._lock:
            for entry in self._live.values():
                _close_if_idle(entry)

    def mark_stale(self, source: Source | None = None) -> None:
        with self._lock:
            entries = [entry for entry in self._live.values() if source in (None, entry.stage.source)]
        for owner in {entry.stage.source for entry in entries} | ({source} if source else set()):
            owner.forget_values()
        for entry in entries:
            entry.stale = True

    def records(self) -> list[StageRecord]:
        with self._lock:
            return [record for record, _ in self._history.values()]

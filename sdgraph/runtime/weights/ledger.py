"""How much of a device's memory may be spent on speed."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable

_SHARE_OF_MEMORY = 0.4
_LEFT_FOR_ACTIVATIONS = 0.35  # of all memory: a later stage, such as the VAE, may need far more than this one
_LEAST_SHARE_OF_FREE_MEMORY = 0.05
_IDLE_SHARE_OF_FREE_MEMORY = 0.1


class Ledger:
    """One per runner and device."""

    def __init__(self, memory: Callable[[], tuple[int, int]], cap: Callable[[], int | None]) -> None:
        """`memory` gives the free and the total bytes. `cap` gives the most that the memory plan allows, if it says."""
        self._memory, self._cap = memory, cap
        self._sizes: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        setting = os.environ.get("SDGRAPH_PACKED_MB", "")
        self._limit = int(setting) << 20 if setting.isdigit() else None

    @property
    def spent(self) -> int:
        return sum(self._sizes.values())

    @property
    def is_capped(self) -> bool:
        return self._cap() is not None

    def charge(self, holder: object, nbytes: int) -> None:
        """For as long as the holder lives."""
        self._sizes[holder] = nbytes

    def room(self) -> int:
        """Bytes left for packed weights."""
        cap = self._cap()
        return self._uncapped_room() if cap is None else max(0, min(cap - self.spent, self._uncapped_room()))

    def _uncapped_room(self) -> int:
        if self._limit is not None:
            return self._limit - self.spent
        free, total = self._memory()
        spare = max(free - total * _LEFT_FOR_ACTIVATIONS, free * _LEAST_SHARE_OF_FREE_MEMORY)
        return int(min(total * _SHARE_OF_MEMORY - self.spent, spare))

    def may_keep_idle(self, nbytes: int) -> bool:
        """Whether this much working memory may be kept between calls."""
        return not self.is_capped and nbytes <= self._memory()[0] * _IDLE_SHARE_OF_FREE_MEMORY

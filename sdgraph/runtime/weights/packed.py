"""Values computed from weights alone (packed, fused, hoisted), and the memory budget they share."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable

from torch import Tensor

from sdgraph.runtime.core.device import Device

_SHARE_OF_MEMORY = 0.4
_LEFT_FOR_ACTIVATIONS = 0.35  # of all memory: a later stage, such as the VAE, may need far more than this one
_LEAST_SHARE_OF_FREE_MEMORY = 0.05


class Budget:
    """One per runner and device."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.values: weakref.WeakSet[Derived] = weakref.WeakSet()
        setting = os.environ.get("SDGRAPH_PACKED_MB", "")
        self.limit: int | None = int(setting) << 20 if setting.isdigit() else None

    @property
    def spent(self) -> int:
        return sum(value.nbytes for value in self.values)

    def room(self) -> int:
        if self.limit is not None:
            return self.limit - self.spent
        free, total = self.device.memory()
        spare = max(free - total * _LEFT_FOR_ACTIVATIONS, free * _LEAST_SHARE_OF_FREE_MEMORY)
        return int(min(total * _SHARE_OF_MEMORY - self.spent, spare))


class Derived:
    """Lives as long as a program uses it."""

    def __init__(self, compute: Callable[[], Tensor], nbytes: int, device: Device) -> None:
        self._compute, self.nbytes, self._device = compute, nbytes, device
        self._value = compute()
        self.stale = False

    @property
    def value(self) -> Tensor:
        if self.stale:
            self._value = self._device.refreshed(self._value, self._compute())
            self.stale = False
        return self._value


class DerivedWeights:
    """One source's derived values, shared by all of its shapes."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._by_key: weakref.WeakValueDictionary[str, Derived] = weakref.WeakValueDictionary()

    def __contains__(self, key: object) -> bool:
        return key in self._by_key

    def get(self, key: str, compute: Callable[[], Tensor], nbytes: int) -> Derived:
        derived = self._by_key.get(key)
        if derived is None:
            derived = self._by_key[key] = Derived(compute, nbytes, self.budget.device)
            self.budget.values.add(derived)
        return derived

    def mark_stale(self) -> None:
        for derived in self._by_key.values():
            derived.stale = True

    def clear(self) -> None:
        self._by_key.clear()

"""Values computed from weights alone: packed, fused or hoisted."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from torch import Tensor

from .ledger import Ledger

Refresh = Callable[[Tensor, Tensor], Tensor]  # from the old tensor and a fresh value to the tensor to use


class Packed:
    """Lives as long as a program uses it."""

    def __init__(self, compute: Callable[[], Tensor], refresh: Refresh) -> None:
        self._compute, self._refresh = compute, refresh
        self._value = compute()
        self.stale = False

    @property
    def value(self) -> Tensor:
        if self.stale:
            self._value = self._refresh(self._value, self._compute())
            self.stale = False
        return self._value


class PackedWeights:
    """One source's values, shared by all of its shapes."""

    def __init__(self, ledger: Ledger, refresh: Refresh) -> None:
        self.ledger, self._refresh = ledger, refresh
        self._by_key: weakref.WeakValueDictionary[str, Packed] = weakref.WeakValueDictionary()

    def __contains__(self, key: object) -> bool:
        return key in self._by_key

    def get(self, key: str, compute: Callable[[], Tensor], nbytes: int) -> Packed:
        packed = self._by_key.get(key)
        if packed is None:
            packed = self._by_key[key] = Packed(compute, self._refresh)
            self.ledger.charge(packed, nbytes)
        return packed

    def mark_stale(self) -> None:
        for packed in self._by_key.values():
            packed.stale = True

    def clear(self) -> None:
        self._by_key.clear()

"""Values computed from weights alone: packed, fused or hoisted."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from torch import Tensor

from .ledger import Ledger

Refresh = Callable[[Tensor, Tensor], Tensor]  # from the old tensor and a fresh value to the tensor to use


class Packed:
    """Lives as long as a program uses it."""

    def __init__(self, refresh: Refresh, value: Tensor, edition: int, nbytes: int) -> None:
        self._refresh, self._value, self._edition = refresh, value, edition
        self.nbytes = nbytes

    def value(self, compute: Callable[[], Tensor], edition: int) -> Tensor:
        if self._edition < edition:
            self._value, self._edition = self._refresh(self._value, compute()), edition
        return self._value


class PackedWeights:
    """One source's values, shared by all of its shapes."""

    def __init__(self, ledger: Ledger, refresh: Refresh) -> None:
        self.ledger, self._refresh = ledger, refresh
        self.edition = 0  # counts the changes of the weights' values
        self._by_key: weakref.WeakValueDictionary[str, Packed] = weakref.WeakValueDictionary()

    def emptied(self) -> PackedWeights:
        store = PackedWeights(self.ledger, self._refresh)
        store.edition = self.edition
        return store

    @property
    def nbytes(self) -> int:
        return sum(packed.nbytes for packed in list(self._by_key.values()))

    def __contains__(self, key: object) -> bool:
        return key in self._by_key

    def get(self, key: str, compute: Callable[[], Tensor], nbytes: int, edition: int) -> Packed:
        """`edition` is that of the weights that `compute` reads."""
        packed = self._by_key.get(key)
        if packed is None:
            packed = self._by_key[key] = Packed(self._refresh, compute(), edition, nbytes)
            self.ledger.charge(packed, nbytes)
        return packed

"""The weights that a runner's modules read, and the constants that are computed from them.

A runner has one store for each device. Modules that share a tensor share its `Weight`, and so they also share the
prepacked copies of it.
"""

import os
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

import torch
from torch import Tensor

from .weight import Weight

# Takes a constant's tensor and its new value, and returns the tensor to use from now on.
Refresh = Callable[[Tensor, Tensor], Tensor]

_SHARE_OF_MEMORY = 0.4  # the most that prepacked weights may take
_LEFT_FOR_ACTIVATIONS = 0.35  # of all memory: a later stage, such as the VAE, may need far more than this one
_LEAST_SHARE_OF_FREE_MEMORY = 0.05
_IDLE_SHARE_OF_FREE_MEMORY = 0.1


class PrepackBudget:
    """How much of a device's memory a runner may spend on speed."""

    def __init__(self, memory: Callable[[], tuple[int, int]], cap: Callable[[], int | None]) -> None:
        """`memory` gives the free and the total bytes. `cap` gives the memory plan's limit, or None if it has none."""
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
        """Count these bytes as spent for as long as `holder` lives."""
        self._sizes[holder] = nbytes

    def room(self) -> int:
        """Bytes left for prepacked weights."""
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


class Constant:
    """A tensor that is computed from weights alone, such as a prepacked weight. It lives while a program uses it."""

    def __init__(self, weights: Sequence[Weight], nbytes: int, refresh: Refresh) -> None:
        self.weights, self.nbytes, self._refresh = weights, nbytes, refresh
        self._value: Tensor | None = None
        self._versions: list[int] | None = None
        self._lock = threading.Lock()  # a background capture may share the constant with a program that is in use

    def value(self, compute: Callable[[], Tensor]) -> Tensor:
        """Return the tensor, after computing it again if one of its weights has changed."""
        with self._lock:
            versions = [weight.version for weight in self.weights]
            if self._value is None or versions != self._versions:
                self._value = compute() if self._value is None else self._refresh(self._value, compute())
                self._versions = versions
            return self._value


class WeightStore:
    def __init__(self, budget: PrepackBudget, refresh: Refresh, lazy_device_type: str | None) -> None:
        """On `lazy_device_type`, asking for a tensor's address would give 0 or flush the device."""
        self.budget, self._refresh, self._lazy_device_type = budget, refresh, lazy_device_type
        self._weights: weakref.WeakValueDictionary[int, Weight] = weakref.WeakValueDictionary()
        self._constants: weakref.WeakValueDictionary[Hashable, Constant] = weakref.WeakValueDictionary()

    def weights_of(self, tensors: Iterable[Tensor], watches_contents: bool) -> list[Weight]:
        """Return each tensor's Weight. `watches_contents` is for tensors that a user's code may write to.

        The contents of a tensor on a GPU are still not watched, since that would wait for the GPU on every call.
        Programs there read such a weight itself, and keep nothing that was computed from it.
        """
        weights = []
        with torch._C.DisableTorchFunction():
            for tensor in tensors:
                if weight := self._weights.get(id(tensor)):
                    weight.poll()
                if weight is None or weight.is_replaced:
                    weight = self._weights[id(tensor)] = Weight(tensor, self._lazy_device_type)
                if watches_contents and (tensor.is_cpu or self._lazy_device_type):
                    weight.watch_contents()
                weights.append(weight)
        return weights

    def constant(self, key: Hashable, weights: Sequence[Weight], nbytes: int) -> Constant:
        constant = self._constants.setdefault(key, Constant(weights, nbytes, self._refresh))
        self.budget.charge(constant, nbytes)
        return constant

    def __contains__(self, key: object) -> bool:
        return key in self._constants

    def bytes_derived_from(self, weights: Collection[Weight]) -> int:
        return sum(constant.nbytes for constant in self._derived_from(weights).values())

    def forget_constants(self, weights: Collection[Weight]) -> None:
        """Make later programs compute their own constants. Existing programs keep theirs, and still refresh them."""
        for key in self._derived_from(weights):
            self._constants.pop(key, None)

    def assume_all_changed(self) -> None:
        for weight in list(self._weights.values()):
            weight.version += 1

    def _derived_from(self, weights: Collection[Weight]) -> dict[Hashable, Constant]:
        wanted = set(weights)
        return {key: value for key, value in list(self._constants.items()) if not wanted.isdisjoint(value.weights)}

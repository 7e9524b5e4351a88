"""The weights that a runner's modules read, and the constants that are computed from them.

A runner has one store for each device. Modules that share a tensor share its `Weight`, and so they also share the
prepacked copies of it.
"""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .contents import Contents, DeviceContents, HostContents, content_hash
from .ledger import Ledger
from .mapped_pages import release_pages

# Takes a constant's tensor and its new value, and returns the tensor to use from now on.
Refresh = Callable[[Tensor, Tensor], Tensor]

_serial_numbers = itertools.count()


class Weight:
    """A parameter, buffer or other tensor that a wrapped module reads. It doesn't keep the tensor's storage alive."""

    def __init__(self, tensor: Tensor, lazy_device_type: str | None) -> None:
        self.tensor = tensor
        self.key = f"weight {next(_serial_numbers)}"
        self.version = 0  # goes up when `poll` finds that the values have changed
        self.is_replaced = False  # programs that read the tensor's old storage must be built again
        self.cast_listeners: list[weakref.WeakMethod[Callable[[], None]]] = []  # told when a cast frees the storage
        self._has_address = _has_storage(tensor) and tensor.device.type not in ("meta", lazy_device_type)
        self._contents: Contents | None = None
        self._hash = (-1, 0)  # a version, and the hash of the values at that version
        self._form, self._address, self._counter = self._read_form(), 0, 0
        self._follow_storage()

    @property
    def is_watched(self) -> bool:
        """Whether `poll` finds writes that move no version counter."""
        return self._contents is not None

    def watch_contents(self) -> None:
        if self._contents is None and _has_storage(self.tensor) and not self.tensor.is_meta:
            with torch._C.DisableTorchFunction():
                is_in_memory = self._has_address and self.tensor.is_cpu
                self._contents = HostContents(self.tensor) if is_in_memory else DeviceContents(self.tensor)

    def content_hash(self) -> int:
        """A hash of the values of a CPU tensor, for cache keys."""
        if self._hash[0] != self.version and self._has_address and self.tensor.is_cpu:
            self._hash = self.version, content_hash(self.tensor)
            release_pages(self.tensor)
        return self._hash[1]

    def poll(self) -> None:
        """Update `version` and `is_replaced`. The version goes up first, so that Ctrl-C can't make it miss a write."""
        storage = self._storage()  # this reference keeps the memory valid while it is hashed
        if self._read_form() != self._form:
            self.is_replaced = True
        elif self._has_address and (storage is None or self.tensor.data_ptr() != self._address):
            # `weight.data = other`. If the old storage is still alive, a program may be pointing at it. If it was
            # freed, programs had only copies of it, and computing those again is enough.
            if storage is None:
                self.version += 1
                self._follow_storage()
            else:
                self.is_replaced = True
        elif self._read_counter() != self._counter or (self._contents and self._contents.has_changed()):
            self.version += 1
            self._counter = self._read_counter()
            if self._contents:
                self._contents.reset()

    def _follow_storage(self) -> None:
        self._counter = self._read_counter()
        if not self._has_address:
            self._storage: Callable[[], Any] = lambda: None
            return
        if self._contents:
            self._contents = HostContents(self.tensor) if self.tensor.is_cpu else DeviceContents(self.tensor)
        self._address = self.tensor.data_ptr()
        self._storage = weakref.ref(self.tensor.untyped_storage(), functools.partial(_on_freed, weakref.ref(self)))

    def _read_form(self) -> tuple[Any, ...]:
        tensor = self.tensor
        return tensor.dtype, tensor.device, tensor.shape, self._has_address and tensor.stride()

    def _read_counter(self) -> int:
        return 0 if self.tensor.is_inference() else self.tensor._version


def poll_weights(weights: Iterable[Weight]) -> None:
    with torch._C.DisableTorchFunction():  # a tensor subclass or a mode would run Python for every attribute
        for weight in weights:
            weight.poll()


def _on_freed(reference: weakref.ref[Weight], _: object) -> None:
    if (weight := reference()) and weight._read_form() != weight._form:
        for listener in filter(None, [method() for method in weight.cast_listeners]):
            listener()


def _has_storage(tensor: Tensor) -> bool:
    """False for a sparse or nested tensor, and for a subclass that only wraps other tensors."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not (is_wrapper or tensor.is_nested or tensor.is_quantized)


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
    def __init__(self, ledger: Ledger, refresh: Refresh, lazy_device_type: str | None) -> None:
        """On `lazy_device_type`, asking for a tensor's address would give 0 or flush the device."""
        self.ledger, self._refresh, self._lazy_device_type = ledger, refresh, lazy_device_type
        self._weights: weakref.WeakValueDictionary[int, Weight] = weakref.WeakValueDictionary()
        self._constants: weakref.WeakValueDictionary[str, Constant] = weakref.WeakValueDictionary()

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

    def constant(self, key: str, weights: Sequence[Weight], nbytes: int) -> Constant:
        constant = self._constants.setdefault(key, Constant(weights, nbytes, self._refresh))
        self.ledger.charge(constant, nbytes)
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

    def _derived_from(self, weights: Collection[Weight]) -> dict[str, Constant]:
        wanted = set(weights)
        return {key: value for key, value in list(self._constants.items()) if not wanted.isdisjoint(value.weights)}

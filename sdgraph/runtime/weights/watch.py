"""Notices on every call, without scanning the module again, that its weights, floats or structure have changed."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .difference import Difference, first_difference
from .scan import Scan, buffer_hash
from .slots import Slot
from .store import Weight, WeightStore, poll_weights


class Change(NamedTuple):
    structure: Difference | None = None  # the programs must be built again
    written: str | None = None  # the name of a weight whose values changed


class Watch:
    def __init__(self, root: Any, store: WeightStore, is_private: bool) -> None:
        """A module `is_private` if only sdgraph can reach it. Its weights change only in ways that move a counter."""
        self._root, self._store, self.is_private = root, store, is_private
        self.on_cast: Callable[[], None] = lambda: None
        self.on_new_structure: Callable[[str], None] = lambda name: None
        self.varying: set[int] = set()  # indices of the floats that have changed before
        self.environment: dict[str, str | None] = {}  # the environment variables that the module was seen to read
        self._found_by_traces: weakref.WeakSet[Weight] = weakref.WeakSet()
        self._state: _State | None = None

    @property
    def state(self) -> _State:
        if self._state is None:
            self._state = self._read()
        return self._state

    @property
    def scan(self) -> Scan:
        return self.state.scan

    def include(self, tensor: Tensor) -> Weight:
        """Also poll a tensor that a trace has read and the scan did not find, such as one in an `lru_cache`."""
        (weight,) = self._store.weights_of([tensor], watches_contents=not self.is_private)
        self._found_by_traces = weakref.WeakSet([*self._found_by_traces, weight])
        return weight

    def forget(self) -> None:
        """Drop every reference to the module's contents. The caller must have closed the module's programs."""
        self._state, self.varying = None, set()

    def poll(self, thorough: bool = False) -> Change:
        """Report what changed since the last poll. Only a thorough poll sees a new attribute of a class."""
        if (old := self._state) is None:
            return Change()
        weights, numbers, new = [*old.weights, *self._found_by_traces], old.numbers, old
        poll_weights(weights)
        replaced = next((weight for weight in weights if weight.is_replaced), None)
        variable = next((name for name, value in self.environment.items() if os.environ.get(name) != value), None)
        if replaced or variable or thorough or not old.follow_numbers():
            new = self._read()
            difference = first_difference(old.scan, new.scan)
            if replaced or variable:
                name = old.scan.name_of(replaced.tensor) if replaced else f"os.environ[{variable!r}]"
                difference = difference or Difference(name)
            if difference:
                self.on_new_structure(difference.name)  # first: after Ctrl-C the next poll must find it again
                self.varying, self.environment, self._found_by_traces = set(), {}, weakref.WeakSet()
                self._state = new
                return Change(difference)
        written = old.written()
        self._state = new
        if new.numbers is not numbers:
            self.varying |= {index for index, value in enumerate(new.numbers) if repr(value) != repr(numbers[index])}
        return Change(written=new.scan.name_of(written.tensor) if written else None)

    def mark(self) -> int:
        """A number that changes with the module's structure, and takes no new scan to compute."""
        contents, lengths = self.state.read_contents()
        return hash((*map(id, contents), *lengths))

    @contextmanager
    def replaced(self, stand_ins: dict[int, Tensor]) -> Iterator[None]:
        """For the duration, put other tensors where the tensors with these ids are kept."""
        scan = self.scan
        slots = [*scan.variables, *(Slot(holder, key) for holder in scan.dicts for key in holder)]
        slots += [Slot(items, i) for items in scan.sequences if isinstance(items, list) for i in range(len(items))]
        originals = [(slot, slot.get()) for slot in slots if id(slot.get()) in stand_ins]
        try:
            for slot, tensor in originals:
                slot.set(stand_ins[id(tensor)])
            yield
        finally:
            for slot, tensor in originals:
                if slot.get() is stand_ins[id(tensor)]:
                    slot.set(tensor)

    def _read(self) -> _State:
        scan, listener = Scan(self._root), weakref.WeakMethod(self._pass_on_cast)
        weights = self._store.weights_of(scan.tensors, watches_contents=not self.is_private)
        for weight in weights:
            weight.cast_listeners = [*(old for old in weight.cast_listeners if old() and old != listener), listener]
        return _State(scan, weights)

    def _pass_on_cast(self) -> None:
        self.on_cast()


class _State:
    """A scan, and the objects that its containers and variables held when it was made."""

    def __init__(self, scan: Scan, weights: list[Weight]) -> None:
        self.scan, self.weights = scan, weights
        self._sized = [*scan.dicts, *scan.sequences]
        self._dicts = list(filter(None, scan.dicts + scan.namespaces))
        self._sequences = list(filter(None, scan.sequences + scan.keyed))
        self._contents, self._lengths = self.read_contents()
        self._buffer_hashes = list(map(buffer_hash, scan.buffers))
        self._versions = [weight.version for weight in weights]
        numbers = [slot.get() for slot in scan.number_slots]
        self._tensor_numbers = [number for number in numbers if type(number) is Tensor]
        self._tensor_values = self._read_tensor_numbers()
        values = iter(self._tensor_values)
        self.numbers = tuple(next(values) if type(number) is Tensor else number for number in numbers)

    def read_contents(self) -> tuple[list[Any], list[int]]:
        contents = [
            *chain.from_iterable(items.values() for items in self._dicts),
            *chain.from_iterable(self._sequences),
        ]
        return contents + [slot.get() for slot in self.scan.variables], [*map(len, self._sized), len(contents)]

    def follow_numbers(self) -> bool:
        """Take over the floats' new values. Return False if anything other than a float may have changed."""
        contents, lengths = self.read_contents()
        if lengths != self._lengths or self._buffer_hashes != list(map(buffer_hash, self.scan.buffers)):
            return False
        if all(map(is_, contents, self._contents)):
            return self._tensor_values == self._read_tensor_numbers()
        numbers = tuple(slot.get() for slot in self.scan.number_slots)
        renewed = [new for new, old in zip(numbers, self.numbers, strict=True) if new is not old]
        changes = len(contents) - sum(map(is_, contents, self._contents))
        if self._tensor_numbers or changes != len(renewed) or set(map(type, renewed)) != {float}:
            return False
        self.numbers, self._contents = numbers, contents
        return True

    def written(self) -> Weight | None:
        """Return a weight whose version has gone up since this method last ran."""
        before, self._versions = self._versions, [weight.version for weight in self.weights]
        if before == self._versions:
            return None
        return next(weight for weight, old in zip(self.weights, before, strict=True) if weight.version != old)

    def _read_tensor_numbers(self) -> list[float]:
        """For hot swapping, PEFT keeps each LoRA scale in a tensor. One read fetches them all."""
        tensors = self._tensor_numbers
        return torch.stack([tensor.to(tensors[0].device) for tensor in tensors]).tolist() if tensors else []

"""Notices on every call, without scanning the module again, that its weights, floats or structure have changed."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable, Hashable, Sequence
from itertools import chain, repeat
from operator import attrgetter, iadd, is_
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from sdgraph.runtime.weights.store import WeightStore
from sdgraph.runtime.weights.weight import Weight, WeightPoller, poll_weights

from .slots import MISSING
from .snapshot import Difference, Snapshot, buffer_hash, first_difference
from .trusted_globals import VariableWatcher


class Change(NamedTuple):
    structure: Difference | None = None  # the programs must be built again
    written: str | None = None  # the name of a weight whose values changed


_NO_CHANGE, _VERSION = Change(), attrgetter("version")


class ChangeDetector:
    def __init__(
        self, root: Any, store: WeightStore, is_private: bool, is_block: bool, callables: Sequence[Any] = ()
    ) -> None:
        """A module `is_private` if only sdgraph can reach it. Its weights change only in ways that move a counter."""
        self._root, self._callables, self._store, self.is_private = root, callables, store, is_private
        self.weights_are_inputs, self._is_block = False, is_block  # change the first only after `forget`
        self.on_cast: Callable[[], None] = lambda: None
        self.on_new_structure: Callable[[Difference], None] = lambda difference: None
        self.varying: set[int] = set()  # indices of the floats that have changed before
        self.environment: dict[str, str | None] = {}  # the environment variables that the module was seen to read
        self.trusted_globals = VariableWatcher()
        self._found_by_traces: weakref.WeakSet[Weight] = weakref.WeakSet()
        self._state: _State | None = None

    @property
    def state(self) -> _State:
        if self._state is None:
            self._state = self._read()
        return self._state

    @property
    def snapshot(self) -> Snapshot:
        return self.state.snapshot

    def include(self, tensor: Tensor) -> Weight:
        """Also poll a tensor that a trace has read and the snapshot did not find, such as one in an `lru_cache`."""
        (weight,) = self._store.weights_of([tensor], watches_contents=not self.is_private)
        self._found_by_traces = weakref.WeakSet([*self._found_by_traces, weight])
        return weight

    def forget(self) -> None:
        """Drop every reference to the module's contents. The caller must have closed the module's programs."""
        self._state, self.varying, self.trusted_globals = None, set(), VariableWatcher()

    def poll(self, thorough: bool = False) -> Change:
        """Report what changed since the last poll. Only a thorough poll sees a new attribute of a class."""
        if (old := self._state) is None:
            return _NO_CHANGE
        scalars, new, replaced, variable = old.scalars, old, None, None
        if old.poller.poll() or self._found_by_traces:
            poll_weights(self._found_by_traces)
            replaced = next((weight for weight in (*old.weights, *self._found_by_traces) if weight.is_replaced), None)
        if self.environment:
            changed = (name for name, value in self.environment.items() if os.environ.get(name) != value)
            variable = next((f"os.environ[{name!r}]" for name in changed), None)
        variable = variable or (self.trusted_globals.changed() if self.trusted_globals.variables else None)
        if replaced or variable or thorough or not old.follow_scalars():
            new = self._read()
            difference = first_difference(old.snapshot, new.snapshot)
            if variable and not difference:
                difference = Difference(variable)
            elif replaced and not difference:
                difference = Difference(old.snapshot.name_of(replaced.tensor), is_weight=True)
            if difference:
                self.on_new_structure(difference)  # first: after Ctrl-C the next poll must find it again
                self.varying, self.environment, self._found_by_traces = set(), {}, weakref.WeakSet()
                self._state, self.trusted_globals = new, VariableWatcher()
                return Change(difference)
        written = old.written()
        self._state = new
        if new.scalars is not scalars:
            self.varying |= {index for index, value in enumerate(new.scalars) if repr(value) != repr(scalars[index])}
        return Change(written=new.snapshot.name_of(written.tensor)) if written else _NO_CHANGE

    def structure_id(self) -> int:
        """A number that changes with the module's structure, and takes no new snapshot to compute."""
        contents, lengths = self.state.read_contents()
        return hash((*map(id, contents), *lengths, *map(id, self.state.read_namespaces())))

    def snapshot_of(self, root: Any, callables: Sequence[Any]) -> Snapshot:
        return Snapshot(root, self.weights_are_inputs, self._is_block, callables)

    def _read(self) -> _State:
        snapshot, listener = self.snapshot_of(self._root, self._callables), weakref.WeakMethod(self._pass_on_cast)
        weights = self._store.weights_of(snapshot.tensors, watches_contents=not self.is_private)
        for weight in weights:
            weight.cast_listeners = [*(old for old in weight.cast_listeners if old() and old != listener), listener]
        return _State(snapshot, weights)

    def _pass_on_cast(self) -> None:
        self.on_cast()


class _State:
    """A snapshot, and the objects that its containers and variables held when it was made."""

    def __init__(self, snapshot: Snapshot, weights: list[Weight]) -> None:
        self.snapshot, self.weights, self.poller = snapshot, weights, WeightPoller(weights)
        containers = [*snapshot.dicts, *snapshot.sequences, *snapshot.weight_dicts]
        self._empty, self._filled = [one for one in containers if not one], list(filter(None, containers))
        # A dict's `values()` is a live view, so it is made only once.
        self._views = [items.values() for items in snapshot.dicts if items]
        self._views += filter(None, snapshot.sequences + snapshot.keyed + snapshot.weight_dicts)
        self._weight_views = [weights.values() for weights in snapshot.weight_dicts if weights]
        self._namespace_views = [namespace.values() for namespace in snapshot.namespaces]
        self._namespaces = self.read_namespaces()
        items = [slot for slot in snapshot.variables if isinstance(slot.holder, dict) and not slot.is_attribute]
        attributes = [slot for slot in snapshot.variables if slot.is_attribute]
        # Holders and keys are kept in separate lists, so that `map` can read every variable without running Python.
        self._items, self._attributes = (([s.holder for s in of], [s.key for s in of]) for of in (items, attributes))
        self._contents, self._lengths = self.read_contents()
        self._buffer_hashes = list(map(buffer_hash, snapshot.buffers))
        self._versions = [weight.version for weight in weights]
        scalars = [slot.get() for slot in snapshot.scalar_slots]
        self._scalar_tensors = [number for number in scalars if type(number) is Tensor]
        self._tensor_values = self._read_scalar_tensors()
        values = iter(self._tensor_values)
        self.scalars = tuple(next(values) if type(number) is Tensor else number for number in scalars)

    @functools.cached_property
    def identities(self) -> list[Any]:
        """The objects other than weights that count by their identity, such as classes and functions."""
        own = [thing for _, thing in self.snapshot.identities if not isinstance(thing, Tensor)]
        code = self.snapshot.library_code
        return [*own, *(code[name] for name in sorted(code))]

    @functools.cached_property
    def structure(self) -> Hashable:
        """Equal for two modules that differ only in the values of their weights and floats, within this process."""
        return xxhash.xxh3_128_digest(repr((self.snapshot.description, *map(id, self.identities))).encode())

    def read_contents(self) -> tuple[list[Any], list[int]]:
        contents: list[Any] = functools.reduce(iadd, self._views, [])
        contents += map(type, chain.from_iterable(self._weight_views))
        contents += map(dict.get, *self._items, repeat(MISSING))
        try:
            contents += list(map(getattr, *self._attributes, repeat(MISSING)))
        except ValueError:  # a closure's cell is empty
            contents += [slot.get() for slot in self.snapshot.variables if slot.is_attribute]
        return contents, [*map(len, self._filled), any(self._empty), len(contents)]

    def read_namespaces(self) -> list[Any]:
        return functools.reduce(iadd, self._namespace_views, [])

    def _has_same_namespaces(self) -> bool:
        """Comparing by equality is several times faster than by identity, and is enough for functions and settings."""
        try:
            return self.read_namespaces() == self._namespaces
        except (RuntimeError, ValueError):  # an array or a tensor was replaced
            return False

    def follow_scalars(self) -> bool:
        """Take over the floats' new values. Return False if anything other than a float may have changed."""
        contents, lengths = self.read_contents()
        if lengths != self._lengths or self._buffer_hashes != list(map(buffer_hash, self.snapshot.buffers)):
            return False
        if not self._has_same_namespaces():
            return False
        if all(map(is_, contents, self._contents)):
            return not self._scalar_tensors or self._tensor_values == self._read_scalar_tensors()
        scalars = tuple(slot.get() for slot in self.snapshot.scalar_slots)
        renewed = [new for new, old in zip(scalars, self.scalars, strict=True) if new is not old]
        changes = len(contents) - sum(map(is_, contents, self._contents))
        if self._scalar_tensors or changes != len(renewed) or set(map(type, renewed)) != {float}:
            return False
        self.scalars, self._contents = scalars, contents
        return True

    def written(self) -> Weight | None:
        """Return a weight whose version has gone up since this method last ran."""
        before, self._versions = self._versions, list(map(_VERSION, self.weights))
        if before == self._versions:
            return None
        return next(weight for weight, old in zip(self.weights, before, strict=True) if weight.version != old)

    def _read_scalar_tensors(self) -> list[float]:
        """For hot swapping, PEFT keeps each LoRA scale in a tensor. One read fetches them all."""
        tensors = self._scalar_tensors
        return torch.stack([tensor.to(tensors[0].device) for tensor in tensors]).tolist() if tensors else []

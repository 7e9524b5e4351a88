"""Notices, cheaply enough for every call, that a stage's weights, numbers or structure changed."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter, is_
from typing import Any, NamedTuple

from torch import Tensor, nn

from .difference import Difference, first_difference
from .scan import Scan, is_plain_tensor
from .slots import Slot

_SAMPLE_BYTES = 64
_version, _form = attrgetter("_version"), attrgetter("dtype", "device", "shape")


class Change(NamedTuple):
    structure: Difference | None = None  # programs must be built again
    written: str | None = None  # a weight's name: packed weights must be refreshed


class Watch:
    def __init__(self, root: Any, addressless: str | None) -> None:
        """`addressless` is a device type on which asking for an address gives 0, or flushes the device."""
        self._root, self._addressless = root, ("meta", addressless)
        self.on_cast: Callable[[], None] = lambda: None
        self.varying: set[int] = set()  # the numbers that have changed before
        self._state: _State | None = None

    @property
    def state(self) -> _State:
        if self._state is None:
            self._state = self._read()
        return self._state

    @property
    def scan(self) -> Scan:
        return self.state.scan

    def forget(self) -> None:
        """Let go of all that the root held. Whoever calls this has no programs left."""
        self._state, self.varying = None, set()

    def poll(self, thorough: bool = False) -> Change:
        """Report what changed since the last poll. Only a thorough one sees a new attribute of a class."""
        if (old := self._state) is None:
            return Change()
        moved, numbers = old.moved(), old.numbers
        written = None if moved else old.written()  # the samples of a moved tensor are freed memory
        if moved or thorough or not old.follow_numbers():
            self._state = new = self._read()
            if difference := first_difference(old.scan, new.scan) or old.stranded(moved):
                self.varying = set()
                return Change(difference)
        state = self.state
        if state.numbers is not numbers:
            self.varying |= {place for place, value in enumerate(state.numbers) if repr(value) != repr(numbers[place])}
        changed = moved[0] if moved else written
        return Change(written=None if changed is None else state.scan.name_of(changed))

    def mark(self) -> int:
        """A number that changes with the structure, at the cost of no new scan."""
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
        return _State(Scan(self._root), self._addressless, self.on_cast)


class _State:
    """One scan, and what its slots and tensors held then. It keeps no weight's memory alive."""

    def __init__(self, scan: Scan, addressless: tuple[str | None, ...], on_cast: Callable[[], None]) -> None:
        self.scan = scan
        self._sized = [*scan.dicts, *scan.sequences, *scan.large]
        self._dicts, self._sequences = list(filter(None, scan.dicts)), list(filter(None, scan.sequences + scan.keyed))
        self._contents, self._lengths = self.read_contents()
        self._array_bytes = [array.tobytes() for array in scan.arrays]
        numbers = [slot.get() for slot in scan.number_slots]
        self._boxed = [number for number in numbers if type(number) is Tensor]
        self._boxed_versions = list(map(_version, self._boxed))
        self.numbers = tuple(number.item() if type(number) is Tensor else number for number in numbers)
        plain = list(filter(is_plain_tensor, scan.tensors))
        self._addressed = [tensor for tensor in plain if tensor.device.type not in addressless]
        self._places, self._forms = self._read_places(), list(map(_form, scan.tensors))
        self._freed: set[int] = set()  # another storage may get the same address
        self._storages = [
            weakref.ref(t.untyped_storage(), functools.partial(_on_freed, self._freed, place, t, _form(t), on_cast))
            for place, t in enumerate(self._addressed)
        ]
        self._versioned = [tensor for tensor in scan.tensors if not tensor.is_inference()]
        self._sampled = [(t, sample) for t in self._addressed if t.is_cpu for sample in _samples(t)]
        self._samples = [sample for _, sample in self._sampled]
        self._versions, self._bytes = list(map(_version, self._versioned)), b"".join(self._samples)

    def read_contents(self) -> tuple[list[Any], list[int]]:
        contents = [*chain.from_iterable(map(dict.values, self._dicts)), *chain.from_iterable(self._sequences)]
        return contents + [slot.get() for slot in self.scan.variables], list(map(len, self._sized))

    def follow_numbers(self) -> bool:
        """Take over the numbers' new values. Return False if anything else may have changed."""
        contents, lengths = self.read_contents()
        if lengths != self._lengths or self._array_bytes != [array.tobytes() for array in self.scan.arrays]:
            return False
        if all(map(is_, contents, self._contents)):
            return self._boxed_versions == list(map(_version, self._boxed))
        numbers = tuple(slot.get() for slot in self.scan.number_slots)
        renewed = [new for new, old in zip(numbers, self.numbers, strict=True) if new is not old]
        changes = len(contents) - sum(map(is_, contents, self._contents))
        if self._boxed or changes != len(renewed) or set(map(type, renewed)) != {float}:
            return False
        self._contents, self.numbers = contents, numbers
        return True

    def moved(self) -> list[Tensor]:
        """The tensors that have other memory or another form."""
        places, forms = self._read_places(), list(map(_form, self.scan.tensors))
        if places == self._places and forms == self._forms and not self._freed:
            return []
        recast = [t for t, new, old in zip(self.scan.tensors, forms, self._forms, strict=True) if new != old]
        return recast + [t for i, t in enumerate(self._addressed) if places[i] != self._places[i] or i in self._freed]

    def stranded(self, moved: list[Tensor]) -> Difference | None:
        """A program that reads a weight where it lies holds its memory. If nobody does, a refresh is enough."""
        ids = set(map(id, moved))
        held = (t for place, t in enumerate(self._addressed) if id(t) in ids and place not in self._freed)
        return next((Difference(self.scan.name_of(tensor)) for tensor in held), None)

    def written(self) -> Tensor | None:
        versions, data = list(map(_version, self._versioned)), b"".join(self._samples)
        if (versions, data) == (self._versions, self._bytes):
            return None
        found = [t for t, new, old in zip(self._versioned, versions, self._versions, strict=True) if new != old]
        start = 0
        for tensor, sample in self._sampled:
            found += [tensor] * (data[start : start + len(sample)] != self._bytes[start : start + len(sample)])
            start += len(sample)
        self._versions, self._bytes = versions, data
        return found[0]

    def _read_places(self) -> list[Any]:
        return list(zip(map(Tensor.data_ptr, self._addressed), map(Tensor.stride, self._addressed), strict=True))


def _on_freed(freed: set[int], place: int, tensor: Tensor, form: Any, on_cast: Callable[[], None], _: object) -> None:
    freed.add(place)
    if _form(tensor) != form:
        on_cast()


def _samples(tensor: Tensor) -> list[Any]:
    """Live views of a tensor's first and last bytes.

    Edits through `.data` (LoRA merges) and to inference tensors move no version counter.
    """
    if type(tensor) not in (Tensor, nn.Parameter) or not tensor.numel() or not tensor.data_ptr():
        return []
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    extent = (last + 1) * tensor.element_size()
    length = min(extent, _SAMPLE_BYTES)
    return [memoryview((ctypes.c_char * length).from_address(tensor.data_ptr() + at)) for at in {0, extent - length}]

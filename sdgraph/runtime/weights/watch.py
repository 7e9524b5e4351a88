"""Notices, cheaply enough for every call, that a stage's weights or structure changed."""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn

from .scan import Scan

_SAMPLE_BYTES = 64
_version, _kind = attrgetter("_version"), attrgetter("dtype", "device", "shape")


class Change(enum.Enum):
    NONE = enum.auto()
    VALUES = enum.auto()  # derived weights must be refreshed
    STRUCTURE = enum.auto()  # programs must be built again


def _same_objects(left: list[Any], right: list[Any]) -> bool:
    return len(left) == len(right) and all(map(is_, left, right))


class Watch:
    def __init__(self, root: Any, addressless: str | None) -> None:
        """`addressless` is a device type on which asking for an address gives 0, or flushes the device."""
        self._root, self._addressless = root, ("meta", addressless)
        self.reset()

    def reset(self, scan: Scan | None = None) -> None:
        """Take the present state as the known one."""
        self.scan = scan = scan or Scan(self._root)
        self._empty = [container for container in chain(scan.dicts, scan.sequences) if not container]
        self._dicts = [container for container in scan.dicts if container]
        self._sequences = [container for container in scan.sequences if container]
        self._contents = self._read_contents()
        addressed = [t for t in scan.tensors if t.device.type not in self._addressless and not t.is_sparse]
        self._addressed, self._unaddressed = addressed, [t for t in scan.tensors if t.device.type in self._addressless]
        self._places = self._read_places()
        # Holding the storage keeps its address from being reused, and the samples readable.
        self._storages = [tensor.untyped_storage() for tensor in addressed]
        self._versioned = [tensor for tensor in scan.tensors if not tensor.is_inference()]
        self._samples = [sample for tensor in addressed if tensor.is_cpu for sample in _samples(tensor)]
        self._values = self._read_values()

    def poll(self) -> Change:
        """Report what changed since the last poll."""
        if self._read_places() != self._places:
            self.reset()
            return Change.STRUCTURE
        values = self._read_values()
        change = Change.NONE if values == self._values else Change.VALUES
        self._values = values
        if any(self._empty) or not _same_objects(self._read_contents(), self._contents):
            before, after = self.scan, Scan(self._root)
            self.reset(after)
            if before.description != after.description or not _same_objects(before.identities, after.identities):
                return Change.STRUCTURE
        return change

    def weights_were_written(self) -> bool:
        return self._read_values() != self._values

    @contextmanager
    def replaced(self, stand_ins: dict[int, Tensor]) -> Iterator[None]:
        """For the duration, put other tensors where the tensors with these ids are kept."""
        scan = self.scan
        slots: list[tuple[Any, Any]] = [(holder, key) for holder in scan.dicts for key in holder] + list(scan.globals)
        slots += [(items, i) for items in scan.sequences if isinstance(items, list) for i in range(len(items))]
        originals = [(holder, key, holder[key]) for holder, key in slots if id(holder[key]) in stand_ins]
        cells = [(cell, cell.cell_contents) for cell in scan.cells if id(cell.cell_contents) in stand_ins]
        try:
            for holder, key, tensor in originals:
                holder[key] = stand_ins[id(tensor)]
            for cell, tensor in cells:
                cell.cell_contents = stand_ins[id(tensor)]
            yield
        finally:
            for holder, key, tensor in originals:
                holder[key] = tensor
            for cell, tensor in cells:
                cell.cell_contents = tensor

    def _read_places(self) -> list[Any]:
        return [*map(Tensor.data_ptr, self._addressed), *map(_kind, self._unaddressed)]

    def _read_contents(self) -> list[Any]:
        contents = [*chain.from_iterable(map(dict.values, self._dicts)), *chain.from_iterable(self._sequences)]
        contents += [cell.cell_contents for cell in self.scan.cells]
        contents += [holder.get(name) for holder, name in self.scan.globals]
        return contents

    def _read_values(self) -> tuple[list[int], bytes]:
        return list(map(_version, self._versioned)), b"".join(self._samples)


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

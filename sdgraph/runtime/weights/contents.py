"""Detects writes to a tensor that its version counter misses.

A write through `.data`, through a numpy view, or to an inference tensor moves no version counter. PEFT and ComfyUI
merge LoRAs through `.data`. Such writes can only be found by looking at the memory itself.
"""

from __future__ import annotations

import contextlib
import ctypes
from typing import Protocol

import torch
import xxhash
from torch import Tensor

from .written_pages import PageRange

_SMALLEST_PAGE_TRACKED = 1 << 17  # bytes; hashing less than this is as quick as asking the kernel
_CHECKSUM_SIDE = 61  # a prime, so that the cube's axes don't line up with a weight's


class Contents(Protocol):
    def has_changed(self) -> bool:
        """Whether the tensor was written to since the last `reset`."""

    def reset(self) -> None: ...


class HostContents:
    """Watches a CPU tensor without keeping its storage alive. Call its methods only while that storage exists."""

    def __init__(self, tensor: Tensor) -> None:
        start, end = _address_range(tensor)
        self._pages: PageRange | None = None
        # Another process can write to shared memory, and a card to pinned memory. Neither uses our page tables.
        if end - start >= _SMALLEST_PAGE_TRACKED and not (tensor.is_shared() or tensor.is_pinned()):
            with contextlib.suppress(OSError):
                self._pages = PageRange(start, end)
        hashed = [(start, self._pages.start), (self._pages.end, end)] if self._pages else [(start, end)]
        self._hashed = [_memory(first, last) for first, last in hashed]
        self._hashes = self._hash()

    def has_changed(self) -> bool:
        return self._hash() != self._hashes or (self._pages is not None and self._pages.was_written())

    def reset(self) -> None:
        if self._pages:
            self._pages.reset()
        self._hashes = self._hash()

    def _hash(self) -> list[int]:
        return list(map(xxhash.xxh3_64_intdigest, self._hashed))


class DeviceContents:
    """Watches a tensor on an accelerator through a checksum. Every look waits for the device."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self.reset()

    def has_changed(self) -> bool:
        return not torch.equal(self._checksum(), self._last)

    def reset(self) -> None:
        self._last = self._checksum()

    def _checksum(self) -> Tensor:
        """Arrange the tensor's bytes as a cube, and sum along each pair of axes. Moving a value changes a sum too."""
        data = self._tensor.detach().flatten().contiguous().view(torch.uint8)
        cube = torch.nn.functional.pad(data, (0, -len(data) % _CHECKSUM_SIDE**2)).view(
            -1, _CHECKSUM_SIDE, _CHECKSUM_SIDE
        )
        return torch.cat([cube.sum(axes, dtype=torch.int32) for axes in ((0, 1), (0, 2), (1, 2))]).cpu()


def content_hash(tensor: Tensor) -> int:
    """A hash of all the bytes of a CPU tensor."""
    return xxhash.xxh3_64_intdigest(_memory(*_address_range(tensor)))


def _address_range(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    has_data = tensor.numel() and tensor.untyped_storage().nbytes()  # FSDP frees a weight by resizing its storage to 0
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size() * bool(has_data)


def _memory(start: int, end: int) -> memoryview:
    return memoryview((ctypes.c_char * (end - start)).from_address(start))

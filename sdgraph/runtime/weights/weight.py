"""One weight, and how a change of it is noticed.

Most writes move torch's version counter. A write through `.data`, through a numpy view, or to an inference tensor
doesn't, and PEFT and ComfyUI merge LoRAs through `.data`. Such writes are found by watching the memory itself.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import mmap
import operator
import os
import platform
import struct
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards

from sdgraph.host.mapped_pages import release_mapped_pages
from sdgraph.runtime.background import is_background_thread

_SMALLEST_PAGE_TRACKED = 1 << 17  # bytes; hashing less than this is as quick as asking the kernel
_SMALLEST_RELEASED = 1 << 19  # bytes
_CHECKSUM_SIDE = 61  # a prime, so that the cube's axes don't line up with a weight's
_USERFAULTFD_SYSCALLS = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY = 1  # with this flag, userfaultfd needs no privilege
_API_VERSION, _WP_UNPOPULATED, _WP_ASYNC = 0xAA, 1 << 13, 1 << 15
_UFFDIO_API, _UFFDIO_REGISTER, _UFFDIO_WRITEPROTECT, _PAGEMAP_SCAN = 0xC018AA3F, 0xC020AA00, 0xC018AA06, 0xC0606610
_REGISTER_MODE_WP, _WRITEPROTECT_MODE_WP = 2, 1
_FAIL_IF_UNREGISTERED, _PAGE_IS_WRITTEN = 2, 2

_all_ranges: weakref.WeakSet[PageRange] = weakref.WeakSet()
_lock = threading.RLock()
_VERSION, _CONTENTS = operator.attrgetter("_version"), operator.attrgetter("_contents")
_serial_numbers = itertools.count()


class Weight:
    """A parameter, buffer or other tensor of a wrapped module. After `.data = x`, its old storage can be freed."""

    def __init__(self, tensor: Tensor, lazy_device_type: str | None) -> None:
        self.tensor = tensor
        self.key = next(_serial_numbers)
        self.version = 0  # goes up when `poll` finds that the values have changed
        self.is_replaced = False  # programs that read the tensor's old storage must be built again
        self.cast_listeners: list[weakref.WeakMethod[Callable[[], None]]] = []  # called when `.to()` frees the storage
        self._has_address = _has_storage(tensor) and tensor.device.type not in ("meta", lazy_device_type)
        self._contents: HostContents | DeviceContents | None = None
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
            self._hash = self.version, xxhash.xxh3_64_intdigest(_memory(*_address_range(self.tensor)))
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
            self._storage: Any = lambda: None
            return
        if self._contents:
            self._contents = HostContents(self.tensor) if self.tensor.is_cpu else DeviceContents(self.tensor)
        self._address = self.tensor.data_ptr()
        self._storage = weakref.ref(self.tensor.untyped_storage(), functools.partial(_on_freed, weakref.ref(self)))

    def _read_form(self) -> tuple[Any, ...]:
        tensor = self.tensor
        return tensor.dtype, tensor.device, tensor.size(), self._has_address and tensor.stride()

    def _read_counter(self) -> int:
        return 0 if self.tensor.is_inference() else self.tensor._version


def poll_weights(weights: Iterable[Weight]) -> None:
    with torch._C.DisableTorchFunction():  # a tensor subclass or a mode would run Python for every attribute
        for weight in weights:
            weight.poll()


class WeightPoller:
    """Polls one module's weights. It first reads them all at once, without running Python for each of them."""

    def __init__(self, weights: list[Weight]) -> None:
        self._weights, self._tensors = weights, [weight.tensor for weight in weights]
        with torch._C.DisableTorchFunction():
            self._has_fast_path = all(weight._has_address for weight in weights) and set(map(type, self._tensors)) <= {
                Tensor,
                nn.Parameter,
            }
            self._with_counters = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._contents: list[Any] = []
        self._marks: list[int] | None = None  # the version counters and addresses, at the last full poll
        self._guards: Any = None

    def poll(self) -> bool:
        """Return False if no weight can have changed."""
        if not self._has_fast_path:
            poll_weights(self._weights)
            return True
        with torch._C.DisableTorchFunction():
            marks = [*map(_VERSION, self._with_counters), *map(Tensor.data_ptr, self._tensors)]
            is_same = marks == self._marks and self._guards.check(*self._tensors)
            if is_same and self._contents == list(map(_CONTENTS, self._weights)) and self._have_same_contents():
                return False
            # Dynamo's guards compare the types, shapes and strides of many tensors in one call.
            self._marks, self._guards = (
                None,
                TensorGuards(*self._tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None),
            )
        poll_weights(self._weights)
        if not any(weight.is_replaced for weight in self._weights):
            self._contents, self._storages = list(map(_CONTENTS, self._weights)), [w._storage for w in self._weights]
            on_host = [contents for contents in self._contents if isinstance(contents, HostContents)]
            self._memory = [memory for contents in on_host for memory in contents.hashed]
            self._hashes = [value for contents in on_host for value in contents.hashes]
            self._pages = [contents.pages for contents in on_host if contents.pages]
            self._marks = None if any(isinstance(one, DeviceContents) for one in self._contents) else marks
        return True

    def _have_same_contents(self) -> bool:
        storages = list(map(weakref.ref.__call__, self._storages))  # these keep the memory valid while it is hashed
        if not all(map(operator.is_not, storages, itertools.repeat(None))):
            return False
        return self._hashes == list(map(xxhash.xxh3_64_intdigest, self._memory)) and not any(
            map(PageRange.was_written, self._pages)
        )


def _on_freed(reference: weakref.ref[Weight], _: object) -> None:
    if (weight := reference()) and weight._read_form() != weight._form:
        for listener in filter(None, [method() for method in weight.cast_listeners]):
            listener()


def _has_storage(tensor: Tensor) -> bool:
    """False for a sparse or nested tensor, and for a subclass that only wraps other tensors."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not (is_wrapper or tensor.is_nested or tensor.is_quantized)


def release_pages(weight: Tensor) -> None:
    """Free the memory of a weight that is mapped from a file, and hasn't been written to."""
    is_mappable = type(weight) in (Tensor, nn.Parameter) and weight.is_cpu and weight.is_contiguous()
    # During a background capture, the caller may be writing to the weight, and that write would be lost.
    if is_mappable and weight.nbytes >= _SMALLEST_RELEASED and not is_background_thread():
        release_mapped_pages(weight.data_ptr(), weight.nbytes)


class HostContents:
    """Watches a CPU tensor without keeping its storage alive. Call its methods only while that storage exists."""

    def __init__(self, tensor: Tensor) -> None:
        start, end = _address_range(tensor)
        self.pages: PageRange | None = None
        # Another process can write to shared memory, and a card to pinned memory. Neither uses our page tables.
        if end - start >= _SMALLEST_PAGE_TRACKED and not (tensor.is_shared() or tensor.is_pinned()):
            with contextlib.suppress(OSError):
                self.pages = PageRange(start, end)
        hashed = [(start, self.pages.start), (self.pages.end, end)] if self.pages else [(start, end)]
        self.hashed = [_memory(first, last) for first, last in hashed]
        self.hashes = self._hash()

    def has_changed(self) -> bool:
        """Whether the tensor was written to since the last `reset`."""
        return self._hash() != self.hashes or (self.pages is not None and self.pages.was_written())

    def reset(self) -> None:
        if self.pages:
            self.pages.reset()
        self.hashes = self._hash()

    def _hash(self) -> list[int]:
        return list(map(xxhash.xxh3_64_intdigest, self.hashed))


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
        cube = nn.functional.pad(data, (0, -len(data) % _CHECKSUM_SIDE**2)).view(-1, _CHECKSUM_SIDE, _CHECKSUM_SIDE)
        return torch.cat([cube.sum(axes, dtype=torch.int32) for axes in ((0, 1), (0, 2), (1, 2))]).cpu()


def _address_range(tensor: Tensor) -> tuple[int, int]:
    """This uses `size()`, since ComfyUI-GGUF overrides `shape` to give that of the unpacked weight."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.size(), tensor.stride(), strict=True))
    has_data = tensor.numel() and tensor.untyped_storage().nbytes()  # FSDP frees a weight by resizing its storage to 0
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size() * bool(has_data)


def _memory(start: int, end: int) -> memoryview:
    return memoryview((ctypes.c_char * (end - start)).from_address(start))


class PageRange:
    """Asks Linux whether the whole pages between two addresses were written to, without reading them.

    The range is write-protected through userfaultfd in its asynchronous mode: the kernel lets a write through at once,
    and only takes the page's protection off. The PAGEMAP_SCAN ioctl then finds unprotected pages. Both need Linux 6.7
    (Documentation/admin-guide/mm/pagemap.rst); elsewhere, making a PageRange raises OSError.
    """

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end = -(-start // mmap.PAGESIZE) * mmap.PAGESIZE, end // mmap.PAGESIZE * mmap.PAGESIZE
        self._was_written = False
        self.reset()

    def was_written(self) -> bool:
        """Whether any page was written to since the last `reset`."""
        with _lock:
            self._was_written = self._was_written or self._scan()
            return self._was_written

    def reset(self) -> None:
        userfaultfd, length = _open_files(os.getpid())[0], self.end - self.start
        with _lock:
            # Two tensors may share pages. The other range must learn of past writes before their record is erased.
            for other in _all_ranges:
                if other.start < self.end and self.start < other.end:
                    other.was_written()
            _ioctl(userfaultfd, _UFFDIO_REGISTER, self.start, length, _REGISTER_MODE_WP, 0)
            _ioctl(userfaultfd, _UFFDIO_WRITEPROTECT, self.start, length, _WRITEPROTECT_MODE_WP)
            self._was_written = False
            _all_ranges.add(self)

    def _scan(self) -> bool:
        found = (ctypes.c_uint64 * 3)()  # room for one struct page_region
        # struct pm_scan_arg: its size, flags, start, end, walk_end, vec, vec_len, max_pages; then four masks of pages.
        where = (96, _FAIL_IF_UNREGISTERED, self.start, self.end, 0, ctypes.addressof(found), 1, 1)
        try:
            pagemap = _open_files(os.getpid())[1]
            return _ioctl(pagemap, _PAGEMAP_SCAN, *where, 0, _PAGE_IS_WRITTEN, 0, _PAGE_IS_WRITTEN) > 0
        except OSError:  # a forked child inherits no protection, so it can't tell
            return True


@functools.cache
def _open_files(process_id: int) -> tuple[int, int]:
    """Return the descriptors of userfaultfd and of the page map. A forked child needs its own."""
    if sys.platform != "linux" or platform.machine() not in _USERFAULTFD_SYSCALLS:
        raise OSError("userfaultfd is not available on this system")
    number = _USERFAULTFD_SYSCALLS[platform.machine()]
    userfaultfd = ctypes.CDLL(None).syscall(number, os.O_CLOEXEC | _USER_MODE_ONLY)
    if userfaultfd < 0:
        raise OSError("userfaultfd is not permitted in this process")
    try:
        _ioctl(userfaultfd, _UFFDIO_API, _API_VERSION, _WP_UNPOPULATED | _WP_ASYNC, 0)
        return userfaultfd, os.open("/proc/self/pagemap", os.O_RDONLY)
    except OSError:
        os.close(userfaultfd)
        raise


def _ioctl(descriptor: int, request: int, *fields: int) -> int:
    """Each of the structs that these requests take is a row of 64-bit fields."""
    import fcntl  # Windows has no such module

    return fcntl.ioctl(descriptor, request, bytearray(struct.pack(f"{len(fields)}Q", *fields)))

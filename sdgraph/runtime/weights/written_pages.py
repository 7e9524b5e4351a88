"""Asks Linux which pages of this process's memory were written to, without reading the pages.

A range is write-protected through userfaultfd in its asynchronous mode: the kernel lets a write through at once, and
only takes the page's protection off. The PAGEMAP_SCAN ioctl then finds unprotected pages. Both need Linux 6.7; see
Documentation/admin-guide/mm/pagemap.rst in the kernel's source.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import platform
import struct
import sys
import threading
import weakref

_USERFAULTFD_SYSCALLS = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY = 1  # with this flag, userfaultfd needs no privilege
_API_VERSION, _WP_UNPOPULATED, _WP_ASYNC = 0xAA, 1 << 13, 1 << 15
_UFFDIO_API, _UFFDIO_REGISTER, _UFFDIO_WRITEPROTECT, _PAGEMAP_SCAN = 0xC018AA3F, 0xC020AA00, 0xC018AA06, 0xC0606610
_REGISTER_MODE_WP, _WRITEPROTECT_MODE_WP = 2, 1
_FAIL_IF_UNREGISTERED, _PAGE_IS_WRITTEN = 2, 2

_all_ranges: weakref.WeakSet[PageRange] = weakref.WeakSet()
_lock = threading.RLock()


class PageRange:
    """The whole pages between two addresses. Making one raises OSError if the system can't track writes."""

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

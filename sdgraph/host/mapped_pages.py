"""Frees the memory of a range that is mapped from a file. The kernel reads the file again if the range is needed."""

import contextlib
import ctypes
import mmap
import sys

import numpy as np

_PRESENT, _SWAPPED, _OF_A_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))  # bits of /proc/self/pagemap


def release_mapped_pages(address: int, nbytes: int) -> None:
    """This does nothing unless every page of the range that is in memory is an unchanged page of a file."""
    if sys.platform != "linux":
        return
    first, end = -(-address // mmap.PAGESIZE), (address + nbytes) // mmap.PAGESIZE
    with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as table:
        table.seek(8 * first)
        pages = np.frombuffer(table.read(8 * (end - first)), np.uint64)
        used = pages[pages & (_PRESENT | _SWAPPED) != 0]
        if len(pages) == end - first and len(used) and (used & _OF_A_FILE).all():
            start, size = ctypes.c_void_p(first * mmap.PAGESIZE), ctypes.c_size_t(len(pages) * mmap.PAGESIZE)
            ctypes.CDLL(None).madvise(start, size, mmap.MADV_DONTNEED)

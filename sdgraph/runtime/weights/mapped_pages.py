"""Gives back the memory of weights that are mapped from a file. They are read from it again if they are needed."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import sys
import threading

import numpy as np
from torch import Tensor, nn

_SMALLEST = 1 << 19  # bytes
_PRESENT, _SWAPPED, _OF_A_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))


def _is_background_thread() -> bool:
    return threading.current_thread().name == "sdgraph capture"


def release_pages(weight: Tensor) -> None:
    """It does nothing to a weight that has been written to, or that isn't mapped."""
    # Beside a background capture, the caller may be writing to it now.
    if sys.platform != "linux" or type(weight) not in (Tensor, nn.Parameter) or _is_background_thread():
        return
    if not weight.is_cpu or weight.nbytes < _SMALLEST or not weight.is_contiguous():
        return
    first, end = -(-weight.data_ptr() // mmap.PAGESIZE), (weight.data_ptr() + weight.nbytes) // mmap.PAGESIZE
    with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as table:
        table.seek(8 * first)
        pages = np.frombuffer(table.read(8 * (end - first)), np.uint64)
        used = pages[pages & (_PRESENT | _SWAPPED) != 0]
        if len(pages) == end - first and len(used) and (used & _OF_A_FILE).all():
            start, size = ctypes.c_void_p(first * mmap.PAGESIZE), ctypes.c_size_t(len(pages) * mmap.PAGESIZE)
            ctypes.CDLL(None).madvise(start, size, mmap.MADV_DONTNEED)

"""Finds the OpenMP runtime that PyTorch uses, so that the C kernels run on PyTorch's threads (threads.c)."""

import ctypes
import sys

import torch

# In the order of `openmp` in threads.c. A runtime needs either GNU's function or the three after it.
_FUNCTIONS = (
    *("omp_get_thread_num", "omp_get_num_threads", "GOMP_parallel"),
    *("__kmpc_global_thread_num", "__kmpc_push_num_threads", "__kmpc_fork_call"),
)


def runtime_functions() -> ctypes.Array[ctypes.c_void_p]:
    """Return their addresses, for `use_openmp`. Raise OSError if PyTorch has no OpenMP runtime."""
    for library in _libraries():
        if hasattr(library, "GOMP_parallel") or hasattr(library, "__kmpc_fork_call"):
            addresses = (ctypes.cast(getattr(library, name, 0), ctypes.c_void_p) for name in _FUNCTIONS)
            return (ctypes.c_void_p * len(_FUNCTIONS))(*addresses)
    raise OSError("this build of torch has no OpenMP runtime")


def _libraries() -> list[ctypes.CDLL]:
    """Where to look, in the order in which the system's loader looked for PyTorch."""
    if sys.platform == "win32":
        return [ctypes.CDLL("libiomp5md.dll")]  # Windows finds a loaded library by its name alone
    # A lookup in a library also searches those that it depends on, whatever a wheel has renamed them to.
    with_dependencies = ctypes.CDLL(torch._C.__file__)
    # On Linux the process's global symbols come first, as those of a runtime in LD_PRELOAD do.
    return [ctypes.CDLL(None), with_dependencies] if sys.platform == "linux" else [with_dependencies]

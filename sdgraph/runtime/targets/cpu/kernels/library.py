"""Loads the fastest variant of the C kernels that this processor can run.

An installed package has every variant as a shared library. In a checkout, the one that is needed is compiled at first
use, and kept in the disk cache.
"""

import ctypes
import logging
import os
import platform
import re
import subprocess
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sdgraph._errors import InputError
from sdgraph.host.disk_cache import DiskCache, digest
from sdgraph.host.processor import processor_features, processor_name

from . import build, openmp
from .arithmetics import ARITHMETICS

log = logging.getLogger("sdgraph")

PREBUILT = build.SOURCES / "prebuilt"
_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "d": ctypes.c_double}
# The functions of each C file that is compiled once for every number format in arithmetics.py. The C files describe
# them. Each letter is the type of an argument.
PRODUCTS = {
    "gemm": {"words": "i"},
    "linear": {"pack_linear": "ppiii", "linear": "pppppiiiii"},
    "stored": {"packed_token_floats": "ii", "pack_tokens": "pppiiii", "stored_linear": "ppppiii"},
    "winograd2": {"pack_winograd2": "ppiii", "winograd2": "pppppppiiiiiiii"},
    "winograd4": {"pack_winograd4": "ppiii", "winograd4": "pppppppiiiiiiii"},
    "attention": {"attention": "pppppiiiiidi"},
}
SIGNATURES = {
    **{
        ARITHMETICS[arithmetic].prefix + name: signature
        for arithmetic, files in build.PRODUCT_FILES.items()
        for file in files
        for name, signature in PRODUCTS[file].items()
    },
    "use_openmp": "p",
    "format_number": "p",
    "dequantize": "ppi",
    "run_on_rows": "pipippi",
    "panel_width": "",
    "prefer_huge_pages": "pi",
    "patches": "pppiiiiiiiiii",
    "group_affine": "ppppiiiidi",
    "layer_norm": "ppppiidi",
}
_NO_ROOM = re.compile("No space left on device|Disk quota exceeded|File too large|File size limit exceeded")

why_off = "SDGRAPH_NATIVE is 0"  # or what stopped the last load
_loading = threading.Lock()
_loaded: dict[tuple[str, ...], "Kernels | None"] = {}
if hasattr(os, "register_at_fork"):  # the thread that is compiling doesn't exist in a forked child
    os.register_at_fork(after_in_child=_loading._at_fork_reinit)  # type: ignore[attr-defined]


class BuildError(Exception):
    """The compiler failed. The error's text is the compiler's output."""


class Kernels:
    """One variant of the kernels. Each function in SIGNATURES is an attribute."""

    def __init__(self, variant: str, library: Any) -> None:
        self.name, self.arithmetics = variant, build.VARIANTS[variant].arithmetics
        self.key = digest(variant, processor_name(), processor_features())  # for cached timings
        self.challenger: Kernels | None = None  # a variant that may be faster; calibration.py times the two
        for name, signature in SIGNATURES.items():
            function = getattr(library, name)
            function.argtypes, function.restype = [_TYPES[letter] for letter in signature], ctypes.c_int64
            setattr(self, name, function)
        self.panel = library.panel_width()
        library.use_openmp(openmp.runtime_functions())


def load() -> Any:
    """Return the kernels, or None if they are off or can't be had. SDGRAPH_KERNELS can name the variant."""
    if os.environ.get("SDGRAPH_NATIVE") == "0":
        return None
    key = (os.environ.get("CC", ""), wanted := os.environ.get("SDGRAPH_KERNELS", ""))
    with _loading:
        if key not in _loaded:
            _loaded[key] = _load_or_explain(wanted)
    return _loaded[key]


def supported_variants() -> list[str]:
    """Fastest first."""
    supports = open_library(build.PROCESSOR).supports
    return [name for name in build.variants_for(platform.machine()) if supports(name.encode())]


def _load_or_explain(wanted: str) -> Kernels | None:
    global why_off
    try:
        openmp.runtime_functions()
        return _load(wanted)
    except InputError:
        raise
    except (OSError, ValueError, BuildError, subprocess.SubprocessError) as error:
        why_off = _explain(error)
        log.warning("the fast CPU kernels are off: %s", why_off)
        return None


def _load(wanted: str) -> Kernels:
    names = supported_variants()
    if wanted:
        if wanted not in names:
            raise InputError(f"SDGRAPH_KERNELS is {wanted!r}, but this processor runs only {', '.join(names)}")
        return Kernels(wanted, open_library(wanted))
    # A variant that has a baseline is never used alone. It comes as its baseline's challenger.
    *preferred, generic = (name for name in names if not build.VARIANTS[name].baseline)
    kernels = next(filter(None, map(_open_if_it_compiles, preferred)), None) or Kernels(generic, open_library(generic))
    for name in names:
        if build.VARIANTS[name].baseline == kernels.name:
            kernels.challenger = _open_if_it_compiles(name)
    return kernels


def _open_if_it_compiles(name: str) -> Kernels | None:
    try:
        return Kernels(name, open_library(name))
    except BuildError as error:
        if _NO_ROOM.search(str(error)):
            raise
        log.info("the %s kernels don't compile, so slower ones are used: %s", name, _first_error(error))
        return None


def open_library(name: str, extra_flags: Sequence[str] = ()) -> ctypes.CDLL:
    """Open a variant's library, or processor.c's. It is compiled if the package lacks it, or with `extra_flags`."""
    if (prebuilt := PREBUILT / f"{name}{build.SUFFIX}").exists() and not extra_flags:
        return ctypes.CDLL(str(prebuilt))
    cache, system = DiskCache(), (platform.system(), platform.machine(), platform.libc_ver())
    key = digest(name, os.environ.get("CC", ""), extra_flags, system)  # every digest covers the source files too
    with cache.scratch_folder() as folder:
        path, binary = Path(folder, f"kernels{build.SUFFIX}"), cache.read("kernels", key)
        if binary is None:
            if failures := build.build({name: path}, build.find_compiler(), extra_flags):
                raise BuildError(failures[name])
            cache.write("kernels", key, path.read_bytes(), f"C kernels: {name}")
        else:
            path.write_bytes(binary)  # load the bytes that the cache has verified, since its file could change
        return ctypes.CDLL(str(path))


def _explain(error: Exception) -> str:
    text = str(error)
    if full := _NO_ROOM.search(text):
        return f"their library can't be written ({full[0]}); make room in {DiskCache().root} and the temporary folder"
    if "OpenMP" in text or "libiomp" in text or str(PREBUILT) in text:
        return text
    if f"kernels{build.SUFFIX}" in text and isinstance(error, OSError):
        return f"their library can't be loaded, likely from a noexec mount; SDGRAPH_CACHE_DIR moves it ({text})"
    return f"install sdgraph from a wheel that has them, or install gcc or clang; CC names it ({_first_error(error)})"


def _first_error(error: Exception) -> str:
    lines = str(error).splitlines() or [type(error).__name__]
    return next((line for line in lines if "error" in line.lower()), lines[0])

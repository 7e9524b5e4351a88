"""Compiles the C kernels for this processor at first use, caches them, and loads them."""

from __future__ import annotations

import ctypes
import logging
import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Any

from sdgraph.host.disk_cache import DiskCache, digest

from .processor import processor_features, processor_name

log = logging.getLogger("sdgraph")

_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "d": ctypes.c_double}
_SIGNATURES = {
    "panel_width": "",
    "prefer_huge_pages": "pi",
    "pack_linear": "ppiii",
    "linear": "pppppiiiii",
    "patches": "pppiiiiiiiiii",
    "pack_winograd2": "ppiii",
    "pack_winograd4": "ppiii",
    "winograd2": "pppppppiiiiiiii",
    "winograd4": "pppppppiiiiiiii",
    "attention": "pppppiiiiidi",
    "group_affine": "ppppiiiidi",
    "layer_norm": "ppppiidi",
}
_FLAGS = [
    "-std=gnu11",
    "-O3",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fPIC",
    "-shared",
    "-pthread",
]
_COMPILE_SECONDS = 300

_loaded: dict[tuple[str, ...], Any] = {}


def load(*extra_flags: str) -> Any:
    """Return the kernels, or None where they can't be built. SDGRAPH_NATIVE=0 turns them off."""
    if os.environ.get("SDGRAPH_NATIVE") == "0":
        return None
    key = (os.environ.get("CC", ""), *extra_flags)
    if key not in _loaded:
        try:
            _loaded[key] = _load(list(extra_flags))
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            lines = str(getattr(error, "stderr", None) or error).splitlines()
            detail = next((line for line in lines if "error" in line), " ".join(lines[:1]))
            log.info("the fast CPU kernels are off: they need gcc, or clang with OpenMP; CC names it (%s)", detail)
            _loaded[key] = None
    return _loaded[key]


def _load(extra_flags: list[str]) -> Any:
    named = shlex.split(os.environ.get("CC", ""))
    native = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
    flags = [*_FLAGS, native, "-fopenmp", *extra_flags]
    cache = DiskCache()
    key = digest(named, flags, processor_name(), processor_features(), platform.libc_ver())
    with cache.scratch_folder() as folder:
        path, binary = Path(folder, "kernels.so"), cache.read("kernels", key)
        if binary is None:
            compiler = named or [next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")]
            sources = sorted(map(str, Path(__file__).parent.glob("*.c")))
            command = [*compiler, *flags, *sources, "-o", str(path), "-lm"]
            subprocess.run(command, check=True, capture_output=True, text=True, timeout=_COMPILE_SECONDS)
            cache.write("kernels", key, path.read_bytes(), f"C kernels for {processor_name()}")
        else:
            path.write_bytes(binary)  # the checked bytes, not a file that could change meanwhile
        library: Any = ctypes.CDLL(str(path))
    for name, signature in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.restype = [_TYPES[letter] for letter in signature], ctypes.c_int64
    library.key, library.panel = key, library.panel_width()
    return library

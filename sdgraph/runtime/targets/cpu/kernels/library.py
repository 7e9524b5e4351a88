"""Compiles the C kernels for this processor at first use, caches them, and loads them."""

import ctypes
import logging
import os
import platform
import re
import shlex
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from sdgraph.host.disk_cache import DiskCache, digest
from sdgraph.host.processor import enable_amx, processor_features, processor_name

from .arithmetics import ARITHMETICS

log = logging.getLogger("sdgraph")

_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "d": ctypes.c_double}
# The functions of the files that are compiled for several arithmetics. Each letter is the type of an argument.
_PRODUCTS = {
    "gemm": {"words": "i"},
    "linear": {"pack_linear": "ppiii", "linear": "pppppiiiii"},
    "stored": {"packed_token_floats": "ii", "pack_tokens": "pppiiii", "stored_linear": "ppppiii"},
    "winograd2": {"pack_winograd2": "ppiii", "winograd2": "pppppppiiiiiiii"},
    "winograd4": {"pack_winograd4": "ppiii", "winograd4": "pppppppiiiiiiii"},
    "attention": {"attention": "pppppiiiiidi"},
}
_SIGNATURES = {
    **{
        one.prefix + name: signature
        for one in ARITHMETICS.values()
        for file in one.files
        for name, signature in _PRODUCTS[file].items()
    },
    "multiplies_bytes": "",
    "format_number": "p",
    "dequantize": "ppi",
    "run_on_rows": "pipippi",
    "panel_width": "",
    "multiplies_pairs": "",
    "prefer_huge_pages": "pi",
    "patches": "pppiiiiiiiiii",
    "group_affine": "ppppiiiidi",
    "layer_norm": "ppppiidi",
}
_FLAGS = ["-std=gnu11", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing", "-fPIC", "-pthread"]
_COMPILE_SECONDS = 300
_NO_ROOM = re.compile("No space left on device|Disk quota exceeded|File too large|File size limit exceeded")

why_off = "SDGRAPH_NATIVE is 0"  # or what stopped the last build
_loading = threading.Lock()
_loaded: dict[tuple[str, ...], Any] = {}
if hasattr(os, "register_at_fork"):  # the thread that is compiling doesn't exist in a forked child
    os.register_at_fork(after_in_child=_loading._at_fork_reinit)  # type: ignore[attr-defined]


def load(*extra_flags: str) -> Any:
    """Return the kernels, or None where they can't be built. SDGRAPH_NATIVE=0 turns them off."""
    if os.environ.get("SDGRAPH_NATIVE") == "0":
        return None
    key = (os.environ.get("CC", ""), *extra_flags)
    with _loading:
        if key not in _loaded:
            _loaded[key] = _load_or_explain(list(extra_flags))
    return _loaded[key]


def _load_or_explain(extra_flags: list[str]) -> Any:
    global why_off
    try:
        return _load(extra_flags)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        text = str(getattr(error, "stderr", None) or error)
        if full := _NO_ROOM.search(text):
            folders = f"{DiskCache().root} and the temporary folder"
            why_off = f"their library can't be written ({full[0]}); make room in {folders}"
        elif "kernels.so" in text and isinstance(error, OSError):
            why_off = f"their library can't be loaded, likely from a noexec mount; SDGRAPH_CACHE_DIR moves it ({text})"
        else:
            detail = next((line for line in text.splitlines() if "error" in line), text.partition("\n")[0])
            why_off = f"they need gcc, or clang with OpenMP; CC names it ({detail})"
        log.info("the fast CPU kernels are off: %s", why_off)
        return None


def _load(extra_flags: list[str]) -> Any:
    named = shlex.split(os.environ.get("CC", ""))
    native = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
    flags = [*_FLAGS, native, "-fopenmp", *(["-DMAY_USE_AMX"] if enable_amx() else []), *extra_flags]
    cache = DiskCache()
    key = digest(named, flags, processor_name(), processor_features(), platform.libc_ver())
    with cache.scratch_folder() as folder:
        path, binary = Path(folder, "kernels.so"), cache.read("kernels", key)
        if binary is None:
            compiler = named or [next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")]
            _build([*compiler, *flags], path)
            cache.write("kernels", key, path.read_bytes(), f"C kernels for {processor_name()}")
        else:
            path.write_bytes(binary)  # load the bytes that the cache has verified, since its file could change
        library: Any = ctypes.CDLL(str(path))
    for name, signature in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.restype = [_TYPES[letter] for letter in signature], ctypes.c_int64
    library.key, library.panel = key, library.panel_width()
    return library


def _build(compiler: list[str], path: Path) -> None:
    def run(arguments: list[str]) -> None:
        subprocess.run([*compiler, *arguments], check=True, capture_output=True, text=True, timeout=_COMPILE_SECONDS)

    folder = Path(__file__).parent
    parts = [[str(folder / f"{file}.c"), *one.flags] for one in ARITHMETICS.values() for file in one.files]
    parts += [[str(file)] for file in sorted(folder.glob("*.c")) if file.stem not in _PRODUCTS]
    objects = [str(path.with_name(f"{number}.o")) for number in range(len(parts))]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(run, [["-c", *part, "-o", name] for part, name in zip(parts, objects, strict=True)]))
    run(["-shared", *objects, "-o", str(path), "-lm"])

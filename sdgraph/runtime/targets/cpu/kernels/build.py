"""Compiles the C kernels into shared libraries, one for each instruction set.

setup.py uses this file to put the libraries into a wheel, and library.py to compile them in a checkout. When setup.py
runs, no other package is installed, so this file imports only the standard library.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).parent
SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
PROCESSOR = "processor"  # the small library that says which variants the processor can run


class Variant(NamedTuple):
    """One build of the kernels. processor.c knows the variants by their names."""

    architecture: str  # as Linux names it, or "" for any
    flags: str
    integer_flags: str  # added for the integer arithmetics
    arithmetics: tuple[str, ...]  # those that the instruction set has fast instructions for, besides float32
    # Another variant of the same vector width. A kernel of this variant is used only if it beats that one's.
    baseline: str = ""


_AVX2, _AVX512 = "-march=haswell", "-march=skylake-avx512 -mprefer-vector-width=512"
_BOTH = ("int16", "int8")
VARIANTS = {  # fastest first
    "amx": Variant("x86_64", _AVX512, "-DVNNI -DAMX", _BOTH, baseline="avx512-vnni"),
    "avx512-amd": Variant("x86_64", _AVX512, "-DVNNI -DAMD", _BOTH),
    "avx512-vnni": Variant("x86_64", _AVX512, "-DVNNI", _BOTH),
    "avx512": Variant("x86_64", _AVX512, "", ("int16",)),
    "avx2-vnni": Variant("x86_64", _AVX2, "-DVNNI", _BOTH),
    "avx2": Variant("x86_64", _AVX2, "", ("int16",)),
    "i8mm": Variant("aarch64", "", "-march=armv8.2-a+dotprod+i8mm -DDOTPROD -DI8MM", _BOTH, baseline="dotprod"),
    "dotprod": Variant("aarch64", "", "-march=armv8.2-a+dotprod -DDOTPROD", _BOTH),
    "generic": Variant("", "", "", ()),
}

# These files are compiled once for each arithmetic, and the others once.
_PRODUCTS = ("stored", "winograd4", "winograd2", "attention", "linear", "gemm")
PRODUCT_FILES = {"float32": _PRODUCTS, "int16": _PRODUCTS, "int8": ("stored",)}
_OTHER_FILES = ("formats", "rows", "norm", "patches", "memory", "threads")
_FLAGS = "-std=gnu11 -O3 -ffp-contract=fast -fno-math-errno -fno-strict-aliasing -fvisibility=hidden"
_COMPILE_SECONDS = 300


def variants_for(machine: str) -> list[str]:
    """Take what `platform.machine` returns."""
    architecture = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine.lower(), machine)  # Windows' and macOS's names
    return [name for name, variant in VARIANTS.items() if variant.architecture in (architecture, "")]


def find_compiler() -> list[str]:
    """Microsoft's compiler lacks the vector extension that the kernels are written in."""
    named = shlex.split(os.environ.get("CC", ""), posix=os.name == "posix")
    return [word.strip('"') for word in named] or [next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")]


def build(libraries: Mapping[str, Path], compiler: Sequence[str], extra_flags: Sequence[str] = ()) -> dict[str, str]:
    """Compile each named variant, or PROCESSOR, to its path. Return the compiler's message for each that failed.

    An old assembler may lack the newest instructions, and the other variants are still of use then.
    """
    command = [*compiler, *_FLAGS.split(), *_system_flags(compiler)]
    units = {name: _units_of(name) for name in libraries}
    distinct = list(dict.fromkeys(unit for listed in units.values() for unit in listed))  # variants share many
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = {unit: str(Path(folder, f"{number}.o")) for number, unit in enumerate(distinct)}
        commands = [
            [*command, *flags.split(), *extra_flags, "-c", str(SOURCES / f"{file}.c"), "-o", objects[file, flags]]
            for file, flags in distinct
        ]
        errors = dict(zip(distinct, pool.map(_run, commands), strict=True))
        failures = {}
        for name, path in libraries.items():
            link = [*command, *extra_flags, "-shared", *(objects[unit] for unit in units[name]), "-o", str(path)]
            if error := next(filter(None, map(errors.get, units[name])), "") or _run(link):
                failures[name] = error
    return failures


def _units_of(name: str) -> list[tuple[str, str]]:
    """Return the C files of a library, each with its flags."""
    if name == PROCESSOR:
        return [(PROCESSOR, "")]
    variant = VARIANTS[name]
    units = [(file, variant.flags) for file in (*PRODUCT_FILES["float32"], *_OTHER_FILES)]
    for arithmetic in ("int16", "int8"):
        flags = f"{variant.flags} {variant.integer_flags} -D{arithmetic.upper()}"
        units += [(file, flags) for file in PRODUCT_FILES[arithmetic]]
    return units


def _system_flags(compiler: Sequence[str]) -> list[str]:
    """Ask the compiler which system it compiles for, since it may be a cross-compiler."""
    asking = [*compiler, "-dM", "-E", "-x", "c", "-"]
    macros = subprocess.run(asking, input=b"", capture_output=True, timeout=_COMPILE_SECONDS).stdout.split()
    if b"_WIN32" not in macros:
        return ["-fPIC"]
    # On Windows gcc doesn't align the stack for AVX (its bug 54412), so no move may rely on the alignment.
    return [] if b"__clang__" in macros else ["-Wa,-muse-unaligned-vector-move", "-static-libgcc"]


def _run(command: list[str]) -> str:
    """Return the compiler's message if it fails."""
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_COMPILE_SECONDS)
    return (done.stderr or f"exit status {done.returncode}") if done.returncode else ""

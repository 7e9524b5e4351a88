"""Opens the variants of the C kernels for tests, also those that this processor can't run."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from sdgraph.runtime.targets.cpu.kernels import build, library, operators
from tests.doubles.kernels.remote import RemoteLibrary

DOUBLES = Path(__file__).parent / "doubles" / "kernels"
ARM_COMPILER = os.environ.get("ARM_CC", "aarch64-linux-gnu-gcc")
WINDOWS_COMPILER = "x86_64-w64-mingw32-gcc"
# For each variant, the oldest processor of QEMU's that should run it.
ARM_PROCESSORS = {"generic": "cortex-a57", "dotprod": "neoverse-n1", "i8mm": "max"}
# The compiler emulates wide vectors with narrow ones.
EMULATED = {
    "16-lanes": ["-DLANES=16", "-UAMD"],
    "emulated-amd": ["-DLANES=16", "-DAMD"],
    "emulated-amx": ["-DLANES=16", "-UAMD", "-include", str(DOUBLES / "amx.h")],
}


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {' and '.join(missing)}")


def emulated(name):
    return library.open_library(library.load().name, [*EMULATED[name], "-O1"])


def cross_compile(compiler, names, folder):
    """Return the server, and the library of each name. A folder's libraries are compiled once."""
    require(compiler)
    libraries, server = {name: folder / f"{name}.library" for name in names}, folder / "server.exe"
    if not server.exists():
        folder.mkdir(exist_ok=True)
        assert build.build(libraries, [compiler]) == {}
        subprocess.run([compiler, "-O2", DOUBLES / "server.c", "-o", server], check=True)
    return server, libraries


def on_arm(name, processor, folder):
    """The command that serves this Arm library."""
    require("qemu-aarch64")
    server, libraries = cross_compile(ARM_COMPILER, [build.PROCESSOR, *ARM_PROCESSORS], folder / "arm")
    emulator = ["qemu-aarch64", "-cpu", processor, "-L", "/usr/aarch64-linux-gnu"]
    return [*emulator, server, libraries[name], "libgomp.so.1"]


def on_windows(name, folder):
    """The command that serves this Windows library. LIBIOMP5MD is the path of that file from torch's Windows wheel."""
    require("wine")
    server, libraries = cross_compile(WINDOWS_COMPILER, [name], folder / "windows")
    return ["wine", server, libraries[name], os.environ["LIBIOMP5MD"]]


@contextlib.contextmanager
def using(variant, folder):
    """Make the operators call a variant: one of `VARIANTS` or `EMULATED`, or such as arm:i8mm or windows:avx2."""
    system, _, name = variant.rpartition(":")
    with contextlib.ExitStack() as stack:
        if system:
            command = on_arm(name, ARM_PROCESSORS[name], folder) if system == "arm" else on_windows(name, folder)
            opened = RemoteLibrary(command, stack.enter_context(pytest.MonkeyPatch.context()))
            stack.callback(opened.close)
        elif name in EMULATED:
            name, opened = "avx512", emulated(name)
        elif name in library.supported_variants():
            opened = library.open_library(name)
        else:
            pytest.skip("this processor can't run it")
        stack.callback(operators.use, library.load())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        operators.use(library.Kernels(name, opened))
        torch.set_num_threads(3)  # so that work is split, and unevenly
        yield


class ManyThreads:
    """This processor's kernels with many_threads.c, which says how well their tasks would fill many threads."""

    def __init__(self, folder, timed=False):
        name, double = library.load().name, Path(folder, "many_threads.o")
        compiling = ["-O2", "-fPIC", "-c", f"-I{build.SOURCES}", DOUBLES / "many_threads.c", "-o", double]
        subprocess.run([*build.find_compiler(), *compiling], check=True)
        self._library = library.open_library(name, ["-Wl,--wrap=run_tasks", str(double)])
        self._library.measure_time(timed)
        self.kernels = library.Kernels(name, self._library)

    def work_and_duration(self):
        """Since the last call: the sum of all threads' work, and the time that it took them together."""
        self._library.read_and_reset(totals := (ctypes.c_double * 2)())
        return tuple(totals)

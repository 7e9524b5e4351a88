"""Checks the disk cache, and the compiler and headers that Inductor needs, far faster than Inductor would."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from sdgraph.diagnosis.finding import Finding, problem
from sdgraph.host.disk_cache import DiskCache

_SOURCE = '#include <Python.h>\n#include <cstddef>\nextern "C" std::size_t probe() { return sizeof(PyObject); }\n'
_TIMEOUT_SECONDS = 30


def check_cache() -> Finding:
    cache = DiskCache()
    if reason := cache.why_unusable():
        return problem("disk cache", "warn", f"{cache.root}: {reason}", "cache_dir_unusable")
    return Finding("disk cache", "ok", "an entry was written and read back")


def check_compiler() -> Finding:
    compiler = os.environ.get("CXX") or {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    headers = {sysconfig.get_path("include"), sysconfig.get_path("platinclude")}
    flags = ["/nologo", "/c"] if sys.platform == "win32" else ["-std=c++17", "-shared", "-fPIC", "-o", "probe.so"]
    if sys.platform == "linux":
        flags.append("-fopenmp")
    try:
        words = [os.path.abspath(compiler)] if os.path.isfile(compiler) else shlex.split(compiler)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "probe.cpp").write_text(_SOURCE)
            result = subprocess.run(
                [*words, *flags, *(f"-I{path}" for path in headers), "probe.cpp"],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=_TIMEOUT_SECONDS,
            )
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        return problem("compiler", "warn", f"{compiler} cannot be run: {error}", "compile_toolchain_missing")
    if result.returncode:
        lines = (result.stderr + result.stdout).splitlines()
        reason = next((line for line in lines if "error" in line), f"exit status {result.returncode}")
        return problem("compiler", "warn", f"{compiler} failed: {reason}", "compile_toolchain_missing")
    return Finding("compiler", "ok", f"{compiler} builds C++ against Python.h")

"""Device names, and the variables that must be set before torch is imported. It imports no torch."""

from __future__ import annotations

import importlib.util
import logging
import os
import re
import sys

from sdgraph._errors import InputError
from sdgraph.diagnosis import versions
from sdgraph.host.disk_cache import DiskCache

log = logging.getLogger("sdgraph")

KINDS = ("auto", "cpu", "cuda", "hpu", "xpu", "mps", "lazy", "xla", "tt")
GAUDI_KERNELS = "/usr/lib/habanalabs/libtpc_kernels.so"

_RECIPE_CACHE_MB = 1024


def parse_device(name: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"([a-z]+)(?::([0-9]{1,3}))?", name)
    if not match or match[1] not in KINDS:
        raise InputError(f"unknown device {name!r}; choose from {', '.join(KINDS)}, with :N for a card")
    return match[1], None if match[2] is None else int(match[2])


def gaudi_present() -> bool:
    return "habana_frameworks" in sys.modules or importlib.util.find_spec("habana_frameworks") is not None


def prepare(device: str, use_graph: bool, backend: str = "auto") -> None:
    """Set what the device's software reads at import. The user's own settings win."""
    kind, _ = parse_device(device)
    if use_graph:
        _forget_inductors_default()
        _point_into_cache("TORCHINDUCTOR_CACHE_DIR", "inductor")
    if kind in ("hpu", "auto") and gaudi_present():
        _prepare_gaudi(use_graph, backend)
    if kind in ("xla", "tt"):
        os.environ.setdefault("XLA_NO_SPECIAL_SCALARS", "1")  # else the values 0 and 1 each compile a new graph
        _point_into_cache("XLA_PERSISTENT_CACHE_PATH", kind)
    if kind == "tt":
        os.environ.setdefault("TT_METAL_OPERATION_TIMEOUT_SECONDS", "300")  # the default is to hang for ever


def _prepare_gaudi(use_graph: bool, backend: str) -> None:
    if not os.environ.get("GC_KERNEL_PATH") and os.path.isfile(GAUDI_KERNELS):
        os.environ["GC_KERNEL_PATH"] = GAUDI_KERNELS
        log.warning("GC_KERNEL_PATH was not set, and Gaudi compiles nothing without it; set it to %s", GAUDI_KERNELS)
    # The bridge takes any free card unless this one is set too. A launcher or the user may show it just one.
    if (module := os.environ.get("HABANA_VISIBLE_MODULES", "").strip()).isdecimal():
        os.environ.setdefault("HLS_MODULE_ID", module)
    if "habana_frameworks.torch" in sys.modules:
        return  # its mode is fixed, and a variable that now said otherwise would mislead the bridge itself
    if not versions.is_intels_torch(versions.library_versions().get("torch", "")):
        os.environ.setdefault("PT_HPU_LAZY_MODE", "0")  # older bridges default to lazy mode, and refuse this torch
    elif use_graph:
        os.environ.setdefault("PT_HPU_LAZY_MODE", "0" if backend.startswith("compile") else "1")
    if "," not in str(DiskCache().root):
        _point_into_cache("PT_HPU_RECIPE_CACHE_CONFIG", "gaudi", f",false,{_RECIPE_CACHE_MB}")


def _forget_inductors_default() -> None:
    """Inductor writes its default folder into the variable, where it would pass for the user's choice."""
    inductor = sys.modules.get("torch._inductor.runtime.cache_dir_utils")
    if inductor and os.environ.get("TORCHINDUCTOR_CACHE_DIR") == inductor.default_cache_dir():
        del os.environ["TORCHINDUCTOR_CACHE_DIR"]


def _point_into_cache(variable: str, name: str, suffix: str = "") -> None:
    """A value that names one of our folders was set by us, or by our parent process, and follows the cache."""
    cache, present = DiskCache(), os.environ.get(variable, "").removesuffix(suffix)
    if present and not cache.is_vendor_folder(present):
        return
    if present == str(cache.vendor_path(name)) and os.path.isdir(present):
        return  # it may be in use, so it is not trimmed now
    if folder := cache.vendor_folder(name):
        os.environ[variable] = f"{folder}{suffix}"
    else:
        os.environ.pop(variable, None)

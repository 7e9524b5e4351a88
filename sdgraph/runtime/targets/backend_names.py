"""Backends by name. Modules are imported on demand, since some need a vendor's package."""

from __future__ import annotations

import difflib
import importlib
import importlib.metadata
import re
from typing import TYPE_CHECKING

from sdgraph._errors import InputError

if TYPE_CHECKING:
    from sdgraph.runtime.core.device import Device
    from sdgraph.runtime.core.program import Backend

ENTRY_POINTS = "sdgraph.backends"
EAGER, HOST = "eager", "cpu"  # the last rungs, which the runner runs itself

_BUILT_IN = {
    "fx": "backends.fx:FxBackend",
    "compile": "backends.compile:CompileBackend",
    "lazy": "targets.lazy.backend:LazyBackend",
    "xla": "targets.lazy.backend:LazyBackend",
    "tt": "targets.lazy.tt_backend:TtBackend",
    "iree": "backends.iree:IreeBackend",
    "cuda": "backends.device_graph:DeviceGraphBackend",
    "xpu": "backends.device_graph:DeviceGraphBackend",
    "hpu": "backends.device_graph:DeviceGraphBackend",
}
_WITH_OPTION = re.compile(r"compile:.+|(cuda|xpu|hpu):plain|iree:gfx[0-9a-f]+")
# What to import before a backend can be used, and what to install if that fails.
_NEEDS = {
    "iree": ("iree.turbine", "iree-turbine"),
    "compile:migraphx": ("torch_migraphx", "torch_migraphx"),
    "compile:openvino": ("openvino.torch", "openvino"),
}
_CHOICES = ("auto", EAGER, "fx", "compile", "hpu", "cuda", "xpu", "lazy", "xla", "tt", "iree")


def check_name(name: str) -> None:
    """Refuse a name that `--backend` doesn't take. This imports no torch."""
    if name in _CHOICES or _WITH_OPTION.fullmatch(name):
        return
    plug_ins = sorted(importlib.metadata.entry_points(group=ENTRY_POINTS).names)
    if name not in plug_ins:
        raise InputError(f"unknown backend {name!r}; choose from {', '.join([*_CHOICES, 'compile:NAME', *plug_ins])}")


def check_installed(name: str) -> None:
    """Refuse a backend whose package is missing. That is a mistake to correct, not a fault to fall back from."""
    family, _, option = name.partition(":")
    if needs := _NEEDS.get(name) or _NEEDS.get(family):
        try:
            importlib.import_module(needs[0])
        except ImportError as error:
            raise InputError(f"backend {name} can't be loaded ({error}). Run: pip install {needs[1]}") from error
    if family == "iree":
        importlib.import_module("sdgraph.runtime.backends.iree").tuning_setting()
    if family == "compile" and option:
        import torch

        if option not in (known := torch.compiler.list_backends(exclude_tags=())):
            usual = sorted({*torch.compiler.list_backends(), "migraphx", "openvino"})
            close = difflib.get_close_matches(option, known)
            raise InputError(f"torch.compile has no backend {option!r}; try {', '.join(close or usual)}")


def make_backend(name: str, device: Device) -> Backend:
    base, _, option = name.partition(":")
    if base not in _BUILT_IN:
        return importlib.metadata.entry_points(group=ENTRY_POINTS)[name].load()(device)
    module, _, factory = _BUILT_IN[base].partition(":")
    return getattr(importlib.import_module(f"sdgraph.runtime.{module}"), factory)(device, *([option] if option else []))

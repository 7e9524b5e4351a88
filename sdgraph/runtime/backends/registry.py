"""Backends by name. Modules are imported on demand, since some need a vendor's package."""

from __future__ import annotations

import importlib
import importlib.metadata
from typing import TYPE_CHECKING

from ..._errors import InputError

if TYPE_CHECKING:
    from ..devices.base import Device
    from .base import Backend

ENTRY_POINTS = "sdgraph.backends"
EAGER, HOST = "eager", "cpu"  # the last rungs, which the runner runs itself

_BUILT_IN = {
    "fx": "fx:FxBackend",
    "compile": "compile:CompileBackend",
    "lazy": "lazy:LazyBackend",
}
_CHOICES = ("auto", EAGER, "fx", "compile", "hpu", "cuda", "xpu", "lazy", "xla", "tt", "iree")


def check_name(name: str) -> None:
    """Refuse a name that `--backend` doesn't take. This imports no torch."""
    if name in _CHOICES or name in _BUILT_IN or (name.startswith("compile:") and name != "compile:"):
        return
    plug_ins = sorted(importlib.metadata.entry_points(group=ENTRY_POINTS).names)
    if name not in plug_ins:
        raise InputError(f"unknown backend {name!r}; choose from {', '.join([*_CHOICES, 'compile:NAME', *plug_ins])}")


def make_backend(name: str, device: Device) -> Backend:
    base, _, option = name.partition(":")
    if base not in _BUILT_IN:
        return importlib.metadata.entry_points(group=ENTRY_POINTS)[name].load()(device)
    module, _, factory = _BUILT_IN[base].partition(":")
    return getattr(importlib.import_module(f".{module}", __package__), factory)(device, *([option] if option else []))

"""From a `--device` value to a Device."""

from __future__ import annotations

import importlib
import logging
from typing import TYPE_CHECKING

from sdgraph._errors import InputError

from .platforms import gaudi_present, parse_device

if TYPE_CHECKING:
    from sdgraph.runtime.core.device import Device

log = logging.getLogger("sdgraph")

_MODULES = {"cpu": ".cpu.device", "hpu": ".gaudi.device", "lazy": ".lazy.device", "xla": ".lazy.xla", "tt": ".lazy.tt"}
_MODULES |= {kind: f".gpu.{kind}" for kind in ("cuda", "xpu", "mps")}


def open_device(name: str) -> Device:
    """Raises InputError if the device isn't there."""
    kind, index = parse_device(name)
    if kind != "auto":
        return _device_class(kind)(index)
    if gaudi_present():
        try:
            return _device_class("hpu")(index)
        except InputError as error:
            log.warning("not using Gaudi: %s", error)
    for kind in ("cuda", "xpu", "mps"):
        if _device_class(kind).is_present():
            return _device_class(kind)(index)
    return _device_class("cpu")(index)


def _device_class(kind: str) -> type[Device]:
    return getattr(importlib.import_module(_MODULES[kind], __package__), kind.capitalize())

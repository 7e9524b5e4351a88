"""From a `--device` value to a Device."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from ..environment import gaudi_present, parse_device

if TYPE_CHECKING:
    from .base import Device


def open_device(name: str) -> Device:
    """Raises InputError if the device isn't there."""
    kind, index = parse_device(name)
    if kind == "auto":
        kind = _best_kind()
    return getattr(importlib.import_module(f".{kind}", __package__), kind.capitalize())(index)


def _best_kind() -> str:
    if gaudi_present():
        return "hpu"
    import torch

    for kind, module in (("cuda", torch.cuda), ("xpu", torch.xpu), ("mps", torch.backends.mps)):
        if module.is_available():
            return kind
    return "cpu"

"""Stable Diffusion through captured graphs.

The names in `__all__` are the public interface. Every submodule is private and may change.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ._errors import CaptureError, InputError, SdgraphError
from ._version import __version__ as __version__

if TYPE_CHECKING:
    from .pipeline.accelerate import accelerate, decelerate
    from .runtime.runner import GraphRunner, trust
    from .workers.library import load, load_upscaler

__all__ = [
    "CaptureError",
    "GraphRunner",
    "InputError",
    "SdgraphError",
    "accelerate",
    "decelerate",
    "load",
    "load_upscaler",
    "trust",
]

# Imported on first use: torch takes seconds, and Gaudi's variables must be set before it.
_LAZY_IMPORTS = {
    "load": ".workers.library",
    "load_upscaler": ".workers.library",
    "accelerate": ".pipeline.accelerate",
    "decelerate": ".pipeline.accelerate",
    "GraphRunner": ".runtime.runner",
    "trust": ".runtime.runner",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'sdgraph' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_IMPORTS[name], __name__), name)

"""Imports the packages that only some features need."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any

from sdgraph._errors import InputError

_PACKAGES = {"cv2": "opencv-python-headless"}  # pip's name for a module, where the two differ


def require(module: str, feature: str) -> None:
    """Raise InputError, with the command that installs it, if a top-level module is missing. Nothing is imported."""
    if importlib.util.find_spec(module) is None:
        package = _PACKAGES.get(module, module)
        raise InputError(f"{feature} needs the package {package}; install it with: pip install {package}")


def import_extra(module: str, feature: str) -> Any:
    require(module.partition(".")[0], feature)
    return importlib.import_module(module)

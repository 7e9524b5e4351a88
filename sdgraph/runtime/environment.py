"""Device names, and the variables that must be set before torch is imported. It imports no torch."""

from __future__ import annotations

import importlib.util
import os
import re

from .._errors import InputError
from .disk_cache import DiskCache

KINDS = ("auto", "cpu", "cuda", "hpu", "xpu", "mps", "lazy", "xla", "tt")


def parse_device(name: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"([a-z]+)(?::([0-9]{1,3}))?", name)
    if not match or match[1] not in KINDS:
        raise InputError(f"unknown device {name!r}; choose from {', '.join(KINDS)}, with :N for a card")
    return match[1], None if match[2] is None else int(match[2])


def gaudi_present() -> bool:
    return importlib.util.find_spec("habana_frameworks") is not None


def prepare(device: str, use_graph: bool) -> None:
    """Set what the device's software reads at import. The user's own settings win."""
    if use_graph and "TORCHINDUCTOR_CACHE_DIR" not in os.environ and (folder := DiskCache().vendor_folder("inductor")):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)

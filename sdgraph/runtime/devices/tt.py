"""Tenstorrent cards, through tt-xla."""

from __future__ import annotations

from importlib import import_module

from ..backends.registry import HOST
from .xla import Xla


class Tt(Xla):
    kind = "tt"
    rungs = ("tt", "xla", HOST)
    install_line = "pip install pjrt-plugin-tt, from Tenstorrent's package index (see the tt-xla guide)"

    def _configure(self) -> None:
        import_module("tt_torch")  # registers the "tt" compiler
        self._runtime.set_device_type("TT")
        self._xla.set_custom_compile_options({"enable_trace": "true"})

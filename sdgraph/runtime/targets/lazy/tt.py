"""Tenstorrent cards, through tt-xla."""

from __future__ import annotations

import os
from importlib import import_module

from sdgraph.runtime.graph.plan import Pass
from sdgraph.runtime.rungs import HOST

from .functional_forms import functional_forms
from .xla import Xla


class Tt(Xla):
    kind = "tt"
    rungs = ("tt", "xla", HOST)
    rounding_allowance = 8.0  # its matrix engine drops low bits, and eager runs on the host
    install_line = "pip install pjrt-plugin-tt, from Tenstorrent's package index (see the tt-xla guide)"

    def _configure(self) -> None:
        import_module("tt_torch")  # registers the "tt" compiler
        self._runtime.set_device_type("TT")
        options: dict[str, object] = {"optimization_level": 1}  # level 0 prepares the weights again on every call
        if os.environ.get("TT_RUNTIME_TRACE_REGION_SIZE"):  # only the user can know how much a model's trace needs
            options["enable_trace"] = "true"
        self._xla.set_custom_compile_options(options)

    def passes(self, for_compiler: bool) -> list[Pass]:
        return [functional_forms]

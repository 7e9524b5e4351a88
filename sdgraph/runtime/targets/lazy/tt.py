"""Tenstorrent cards, through tt-xla."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

from torch import fx
from torch.nn import functional

from sdgraph.runtime.backends.compile import FoldingBackend
from sdgraph.runtime.device import Device, GraphUse
from sdgraph.runtime.passes.nodes import arguments, aten, find, replace
from sdgraph.runtime.passes.plan import Pass, Plan
from sdgraph.runtime.policy import HOST

from .xla import XlaDevice

# Each operator's function, the arguments that it takes by position, and those by name.
_FORMS: dict[Any, tuple[Callable[..., Any], tuple[str, ...], tuple[str, ...]]] = {
    aten.group_norm.default: (functional.group_norm, ("input", "num_groups", "weight", "bias", "eps"), ()),
    aten.layer_norm.default: (functional.layer_norm, ("input", "normalized_shape", "weight", "bias", "eps"), ()),
    aten.gelu.default: (functional.gelu, ("self",), ("approximate",)),
    aten.scaled_dot_product_attention.default: (
        functional.scaled_dot_product_attention,
        ("query", "key", "value"),
        ("attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"),
    ),
}


class TenstorrentDevice(XlaDevice):
    kind = "tt"
    backends = ("tt", "xla", HOST)
    rounding_allowance = 8.0  # its matrix engine drops low bits, and eager runs on the host
    install_line = "pip install pjrt-plugin-tt, from Tenstorrent's package index (see the tt-xla guide)"

    def _configure(self) -> None:
        import_module("tt_torch")  # registers the "tt" compiler
        self._runtime.set_device_type("TT")
        options: dict[str, object] = {"optimization_level": 1}  # level 0 prepares the weights again on every call
        if os.environ.get("TT_RUNTIME_TRACE_REGION_SIZE"):  # only the user can know how much a model's trace needs
            options["enable_trace"] = "true"
        self._xla.set_custom_compile_options(options)

    def passes(self, use: GraphUse) -> list[Pass]:
        return [functional_forms]


class TenstorrentBackend(FoldingBackend):
    warm_up_runs = 3  # with tracing on, the card compiles, records its trace, and only then replays

    def __init__(self, device: Device) -> None:
        super().__init__(device, "tt")
        self.name = "tt"


def functional_forms(graph: fx.Graph, plan: Plan) -> None:
    """Call norms, GELU and attention by their `torch.nn.functional` names, which is how tt-xla finds them."""
    for node in find(graph, *_FORMS):
        function, by_position, by_name = _FORMS[node.target]
        call = arguments(node)
        replace(node, function, *(call[name] for name in by_position), **{name: call[name] for name in by_name})

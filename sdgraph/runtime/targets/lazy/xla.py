"""Devices that are reached through torch_xla: TPUs, the CPU, and Tenstorrent's cards with tt-xla."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from sdgraph._errors import InputError
from sdgraph.runtime.backends.compile import FoldingBackend
from sdgraph.runtime.device import Device, GraphUse, Placement
from sdgraph.runtime.passes.nodes import arguments, aten, find, replace
from sdgraph.runtime.passes.plan import Pass, Plan
from sdgraph.runtime.policy import HOST

from .device import claim_lazy_core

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
_UPSAMPLING: dict[Any, str] = {aten.upsample_nearest2d.vec: "nearest", aten.upsample_bilinear2d.vec: "bilinear"}


class XlaDevice(Device):
    kind = "xla"
    backends: tuple[str, ...] = ("xla", HOST)
    default_dtype = half_dtype = torch.bfloat16
    # A prologue would be a second graph to compile, and that takes minutes.
    placement = Placement(traces_on_host=True, weights_on_host=True, has_addresses=False, has_prologue=False)
    float32_tolerance = 5e-2  # these chips multiply in bfloat16
    install_line = "pip install torch==2.9.1 torchvision==0.24.1 torch_xla==2.9.0"

    def __init__(self, index: int | None = None) -> None:
        super().__init__(index)
        try:
            self._xla: Any = import_module("torch_xla")
            self._runtime: Any = import_module("torch_xla.runtime")
            self._configure()
        except ImportError as error:
            raise InputError(f"device {self.kind} can't be loaded ({error}). Run: {self.install_line}") from error
        claim_lazy_core(self.kind)
        if (index or 0) >= (count := self.card_count()):
            raise InputError(f"there is no device {self.name}: torch_xla finds {count}, numbered from 0")
        self._device = torch.device("xla", index or 0)
        if self._runtime.device_type() == "CPU":
            self.default_dtype, self.float32_tolerance = torch.float32, Device.float32_tolerance

    def _configure(self) -> None:
        """A subclass sets its options here, before XLA's runtime starts."""

    @property
    def torch_device(self) -> torch.device:
        return self._device

    @property
    def description(self) -> str:
        return f"{self.kind} {self._runtime.device_type()}, torch_xla {self._xla.__version__}"

    def card_count(self) -> int:
        return self._runtime.addressable_runtime_device_count()

    def upload(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu and tensor.dim() == 0:
            # Equal scalars share one graph parameter, so a scalar's value could change the graph.
            return tensor.reshape(1).to(self.torch_device).reshape(())
        return tensor.to(self.torch_device)

    def flush(self) -> None:
        self._xla.sync()

    def synchronize(self) -> None:
        self._xla.sync(wait=True)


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
    """Call norms, GELU, attention and upsampling as `torch.nn.functional` does, which is how tt-xla finds them."""
    for node in find(graph, *_UPSAMPLING):
        call = arguments(node)  # tt-xla reads these only as keywords, and makes a gather of any other form
        size = {"size": call["output_size"]} if call["output_size"] else {"scale_factor": call["scale_factors"]}
        corners = {"align_corners": call["align_corners"]} if "align_corners" in call else {}
        replace(node, functional.interpolate, call["input"], mode=_UPSAMPLING[node.target], **size, **corners)
    for node in find(graph, *_FORMS):
        function, by_position, by_name = _FORMS[node.target]
        call = arguments(node)
        replace(node, function, *(call[name] for name in by_position), **{name: call[name] for name in by_name})

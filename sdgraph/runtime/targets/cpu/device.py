"""The CPU as a device, and the choice of its passes and its arithmetic."""

import functools
import os
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import fx

from sdgraph._float32 import HALF_TYPES
from sdgraph.host.processor import processor_name
from sdgraph.runtime.device import Device, GraphUse
from sdgraph.runtime.passes.attention import recognise_attention
from sdgraph.runtime.passes.nodes import info
from sdgraph.runtime.passes.plan import Pass, Plan
from sdgraph.runtime.passes.simplify import channels_last, simplify

from .fast_reference import VerifiedWinograd
from .kernels import calibration, library, operators
from .kernels.arithmetics import FLOAT32, FOR_FLOAT_LAYERS, CpuArithmetic
from .passes import fusion, onednn, products, rows, stored
from .passes.widen import widen_from_products

_PRODUCTS = (
    stored.quantized_and_wide_layers,
    products.winograd,
    products.linear,
    stored.remaining_layers,
    products.patch_conv,
    products.attention,
)
_AFTER_PRODUCTS = (fusion.fuse_gates, rows.fuse_rows, fusion.norms, fusion.fuse_neighbours, channels_last)


class CpuDevice(Device):
    kind = "cpu"
    is_host = True
    default_dtype = torch.float32
    half_dtype = torch.bfloat16

    def __init__(self, index: int | None = None) -> None:
        super().__init__(index)
        if os.environ.get("SDGRAPH_KERNELS"):
            library.load()  # a wrong name is an error now, rather than a failed capture later

    @property
    def torch_device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def description(self) -> str:
        return f"cpu {processor_name()}"

    def passes(self, use: GraphUse) -> list[Pass]:
        return [channels_last] if use == "compiled" else [self._use_kernels]

    def coarse_products(self, dtype: torch.dtype) -> str | None:
        return None if (arithmetic := self._arithmetic(dtype)) is FLOAT32 else arithmetic.name

    def prepare_kernels(self) -> None:
        threading.Thread(target=library.load, name="sdgraph kernels").start()

    def reference_kernels(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._arithmetic(torch.float32) is FLOAT32 else VerifiedWinograd()

    def _arithmetic(self, dtype: torch.dtype) -> CpuArithmetic:
        """Half-precision tensors may always have coarse products. Float32 ones may only with `precision="mixed"`."""
        may_round = dtype in HALF_TYPES or (self.precision == "mixed" and dtype == torch.float32)
        if not (may_round and (kernels := _kernels())):
            return FLOAT32
        fastest = next(arithmetic for arithmetic in FOR_FLOAT_LAYERS if arithmetic.is_fast(kernels))
        return FLOAT32 if dtype == torch.bfloat16 and calibration.bfloat16_wins(kernels) else fastest

    def _use_kernels(self, graph: fx.Graph, plan: Plan) -> None:
        recognise_attention(graph, plan)
        dtypes = {info(node).dtype for node in graph.nodes if "info" in node.meta}
        coarsest = next((half for half in reversed(HALF_TYPES) if half in dtypes), torch.float32)
        passes, arithmetic = _float32_passes(), FLOAT32 if plan.must_be_exact else self._arithmetic(coarsest)
        if arithmetic is not FLOAT32 and (widen_from_products(graph, plan) or self.precision == "mixed"):
            passes = [simplify, *(functools.partial(one, allowed=arithmetic) for one in _PRODUCTS), *_AFTER_PRODUCTS]
        elif coarsest == torch.bfloat16 and _kernels() and calibration.bfloat16_wins(_kernels()):
            passes = [functools.partial(onednn.onednn, dtype=torch.bfloat16), *passes]
        for rewrite in [*passes, stored.fast_dequantize] if _kernels() else passes:
            plan.survey(graph)
            rewrite(graph, plan)


def _float32_passes() -> list[Pass]:
    """Use each C kernel only if it is faster than torch on this processor."""
    speed = calibration.relative_speed(kernels) if (kernels := _kernels()) else 0
    if speed < calibration.PAYS_WITH_WINOGRAD:
        return [onednn.onednn, channels_last] if onednn.available() else [channels_last]
    return [*(_PRODUCTS if speed >= calibration.PAYS_AS_IS else [products.winograd]), *_AFTER_PRODUCTS]


def _kernels() -> Any:
    if kernels := library.load():
        operators.use(kernels := calibration.fastest(kernels))
    return kernels

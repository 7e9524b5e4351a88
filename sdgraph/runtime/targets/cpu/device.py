from __future__ import annotations

import torch

from sdgraph.runtime.core.device import Device
from sdgraph.runtime.graph.channels_last import channels_last
from sdgraph.runtime.graph.plan import Pass

from .kernels import calibration, library, operators
from .kernels.processor import processor_name
from .passes import onednn
from .passes.native_attention import native_attention
from .passes.native_conv import patch_conv, winograd
from .passes.native_fusion import native_fusion
from .passes.native_linear import native_linear
from .passes.native_norm import native_norm


class Cpu(Device):
    kind = "cpu"
    is_host = runs_inductor = True
    default_dtype = torch.float32
    half_dtype = torch.bfloat16

    @property
    def torch_device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def description(self) -> str:
        return f"cpu {processor_name()}"

    def passes(self, for_compiler: bool) -> list[Pass]:
        if for_compiler:
            return [channels_last]
        return _native_passes() or ([onednn.onednn, channels_last] if onednn.available() else [channels_last])


def _native_passes() -> list[Pass]:
    kernels = library.load()
    if kernels is None:
        return []
    operators.use(kernels)
    speed = calibration.relative_speed(kernels)
    if speed < calibration.PAYS_WITH_WINOGRAD:
        return []
    products: list[Pass] = [native_linear, patch_conv, native_attention] if speed >= calibration.PAYS_AS_IS else []
    return [winograd, *products, native_norm, native_fusion, channels_last]

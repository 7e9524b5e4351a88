from __future__ import annotations

import torch

from ..kernels.processor import processor_name
from ..passes import onednn
from ..passes.channels_last import channels_last
from ..passes.plan import Pass
from .base import Device


class Cpu(Device):
    kind = "cpu"
    default_dtype = torch.float32
    half_dtype = torch.bfloat16

    @property
    def torch_device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def description(self) -> str:
        return f"cpu {processor_name()}"

    def passes(self, for_compiler: bool) -> list[Pass]:
        if for_compiler or not onednn.available():
            return [channels_last]
        return [onednn.onednn, channels_last]

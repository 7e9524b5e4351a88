from __future__ import annotations

import threading

import torch

from sdgraph.runtime.core.device import Device
from sdgraph.runtime.graph.channels_last import channels_last
from sdgraph.runtime.graph.plan import Pass

from . import recipes
from .kernels import library
from .kernels.processor import processor_name


class Cpu(Device):
    kind = "cpu"
    is_host = True
    default_dtype = torch.float32
    half_dtype = torch.bfloat16

    @property
    def torch_device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def description(self) -> str:
        return f"cpu {processor_name()}"

    def passes(self, for_compiler: bool) -> list[Pass]:
        return [channels_last] if for_compiler else recipes.exact_passes()

    def narrow_products(self, dtype: torch.dtype) -> str | None:
        return recipes.narrow_products(dtype, self.precision == "mixed")

    def get_ready(self) -> None:
        threading.Thread(target=library.load, name="sdgraph kernels").start()

"""TPUs, or the CPU, through torch_xla."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from sdgraph._errors import InputError
from sdgraph.runtime.device import Device, Placement
from sdgraph.runtime.policy import HOST

from .device import claim_lazy_core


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

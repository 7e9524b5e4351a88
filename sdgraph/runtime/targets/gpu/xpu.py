"""Intel GPUs."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from sdgraph._errors import InputError
from sdgraph.runtime.policy import EAGER

from .recorder import RecordingGpuDevice

_ONEAPI_THAT_CAPTURES_FLASH_ATTENTION = 20260000


class XpuDevice(RecordingGpuDevice):
    kind = "xpu"
    backends: tuple[str, ...] = ("xpu", "xpu:plain", "fx", EAGER)
    api: Any = torch.xpu
    install_hint = "Install Intel's GPU driver and the XPU build of torch"
    float32_tolerance = 2e-3

    def __init__(self, index: int | None = None) -> None:
        super().__init__(index)
        if not hasattr(self.api, "XPUGraph"):
            self.backends = ("fx", EAGER)

    @property
    def description(self) -> str:
        properties = self.api.get_device_properties(self.ordinal)
        return f"xpu {properties.name}, driver {properties.driver_version}"

    @property
    def has_bfloat16(self) -> bool:
        return getattr(self.api.get_device_properties(self.ordinal), "has_bfloat16_conversions", False)

    def fallback_chain(self, backend: str) -> list[str]:
        if backend.startswith("xpu") and backend not in self.backends:
            raise InputError(f"XPU graphs need torch 2.11 or later, not {torch.__version__}; leave --backend out")
        return super().fallback_chain(backend)

    def capturable_kernels(self) -> AbstractContextManager[Any]:
        if int(torch.version.xpu or 0) >= _ONEAPI_THAT_CAPTURES_FLASH_ATTENTION:
            return nullcontext()
        return sdpa_kernel([SDPBackend.OVERRIDEABLE, SDPBackend.MATH])  # the first is oneDNN's

    def new_graph(self) -> Any:
        return self.api.XPUGraph()

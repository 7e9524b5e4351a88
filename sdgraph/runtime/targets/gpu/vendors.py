"""What differs between the GPUs of NVIDIA and AMD (both `cuda`), Intel (`xpu`) and Apple (`mps`)."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sdgraph._errors import InputError
from sdgraph.runtime.device import Device, GraphUse
from sdgraph.runtime.passes.fuse_projections import fuse_projections
from sdgraph.runtime.passes.plan import Pass
from sdgraph.runtime.policy import EAGER

from .recorder import RecordingGpuDevice

_AMD_CHIPS_WITH_BFLOAT16 = ("gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")
_ONEAPI_THAT_CAPTURES_FLASH_ATTENTION = 20260000


class CudaDevice(RecordingGpuDevice):
    kind = "cuda"
    backends = ("cuda", "cuda:plain", EAGER)
    api: Any = torch.cuda
    install_hint = "Install the driver and the CUDA or ROCm build of torch"
    # Convolutions use TF32 by default, which rounds as float16 does, and another layout picks another algorithm.
    float32_tolerance = 2e-2
    has_attention_kernels = True

    @property
    def description(self) -> str:
        toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        return f"cuda {self.api.get_device_properties(self.ordinal).name}, {toolkit}"

    @property
    def has_bfloat16(self) -> bool:
        properties = self.api.get_device_properties(self.ordinal)
        if torch.version.hip:  # torch says yes for every AMD chip
            return properties.gcnArchName.startswith(_AMD_CHIPS_WITH_BFLOAT16)
        return properties.major >= 8

    @property
    def searches_convolutions(self) -> bool:
        """MIOpen's search compiles for minutes. With either flag, the user has chosen for the whole process."""
        cudnn = torch.backends.cudnn
        return not torch.version.hip and cudnn.enabled and not (cudnn.benchmark or cudnn.deterministic)

    @property
    def prefers_channels_last(self) -> bool:
        return not torch.version.hip  # by default torch gives MIOpen channels-first tensors, and would copy others

    @property
    def largest_float32_check(self) -> float:
        # MIOpen searches for a kernel for each convolution in a new type, and runs the candidates at full size.
        return 2e12 if torch.version.hip else super().largest_float32_check

    @property
    def has_memory_snapshot(self) -> bool:
        return self.api.get_allocator_backend() == "native"  # cudaMallocAsync has no pools of torch's

    def new_graph(self) -> Any:
        return self.api.CUDAGraph()

    def drop_workspaces(self) -> None:
        torch._C._cuda_clearCublasWorkspaces()

    def begin_capture(self, graph: Any, pool: Any) -> None:
        # Other threads, such as a server's, may go on using the device.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")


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

    @property
    def has_memory_snapshot(self) -> bool:
        return "xpu" in self.backends  # snapshots came with graphs, in torch 2.11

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


class MpsDevice(Device):
    """Metal has no graph API, so the fastest backend is `fx`."""

    kind = "mps"
    api: Any = torch.mps
    float32_tolerance = 2e-3

    def __init__(self, index: int | None = None) -> None:
        super().__init__(index)
        if (index or 0) >= self.api.device_count():
            raise InputError(f"torch finds no device {self.name}; it needs a Mac with Metal. Choose --device cpu.")
        self._peak = 0

    @classmethod
    def is_present(cls) -> bool:
        return cls.api.device_count() > 0

    def passes(self, use: GraphUse) -> list[Pass]:
        return [fuse_projections]

    def synchronize(self) -> None:
        self.api.synchronize()
        self.peak_memory()

    def random_state(self) -> Tensor:
        return torch.cat([torch.get_rng_state(), self.api.get_rng_state()])

    def release_memory(self) -> None:
        self.peak_memory()
        self.api.empty_cache()

    def memory(self) -> tuple[int, int]:
        total = self.api.recommended_max_memory()
        return max(0, total - self.api.current_allocated_memory()), total

    def peak_memory(self) -> int:
        """Metal keeps no peak, so this is the most that was seen."""
        self._peak = max(self._peak, self.api.driver_allocated_memory())
        return self._peak

"""NVIDIA GPUs, and AMD's through ROCm."""

from typing import Any

import torch

from sdgraph.runtime.policy import EAGER

from .recorder import RecordingGpuDevice

_AMD_CHIPS_WITH_BFLOAT16 = ("gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")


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

    def new_graph(self) -> Any:
        return self.api.CUDAGraph()

    def drop_workspaces(self) -> None:
        torch._C._cuda_clearCublasWorkspaces()

    def begin_capture(self, graph: Any, pool: Any) -> None:
        # Other threads, such as a server's, may go on using the device.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")

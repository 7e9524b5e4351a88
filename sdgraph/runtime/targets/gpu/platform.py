import sys
from collections.abc import Iterator

from sdgraph.diagnosis import installations, versions
from sdgraph.diagnosis.finding import Finding
from sdgraph.runtime.targets.platform import Platform

_RECORDED = "backends.device_graph:DeviceGraphBackend"


class _GpuPlatform(Platform):
    doctor_check = "targets.gpu.examine:examine_card"

    def is_likely(self) -> bool:
        return versions.torch_flavour() in installations.FLAVOURS_OF_DEVICE[self.kind]


class CudaPlatform(_GpuPlatform):
    kind = "cuda"
    device = "targets.gpu.vendors:CudaDevice"
    backends = {"cuda": _RECORDED, "compile:migraphx": "backends.compile:FoldingBackend"}
    backend_options = "cuda:plain"
    backend_packages = {"compile:migraphx": ("torch_migraphx", "torch_migraphx")}
    ray_resource = "GPU"
    debug_switches = {"CUDA_LAUNCH_BLOCKING": "1", "HIP_LAUNCH_BLOCKING": "1"}
    doctor_backends = ("cuda", "compile")

    def findings(self, index: int, is_named: bool, installed: dict[str, str]) -> Iterator[Finding]:
        if flavour := versions.torch_flavour():
            yield installations.torch_build_finding(self.kind if is_named else "auto", flavour)
        if flavour == "rocm":
            yield from installations.radeon_findings(index)


class XpuPlatform(_GpuPlatform):
    kind = "xpu"
    device = "targets.gpu.vendors:XpuDevice"
    backends = {"xpu": _RECORDED}
    backend_options = "xpu:plain"
    ray_resource = "GPU"
    doctor_backends = ("xpu",)

    def findings(self, index: int, is_named: bool, installed: dict[str, str]) -> Iterator[Finding]:
        if is_named and (flavour := versions.torch_flavour()):
            yield installations.torch_build_finding(self.kind, flavour)


class MpsPlatform(_GpuPlatform):
    kind = "mps"
    device = "targets.gpu.vendors:MpsDevice"
    has_cards = False
    doctor_backends = ("fx",)

    def is_likely(self) -> bool:
        return sys.platform == "darwin"


CUDA, XPU, MPS = CudaPlatform(), XpuPlatform(), MpsPlatform()

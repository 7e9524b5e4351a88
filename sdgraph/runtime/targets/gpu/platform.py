import os
import sys
from collections.abc import Iterator

from sdgraph.diagnosis import hardware, versions
from sdgraph.diagnosis.finding import Finding, problem
from sdgraph.runtime.targets.platform import Platform

_RECORDED = "backends.device_graph:DeviceGraphBackend"
_FLAVOUR_OF_VENDOR = {"nvidia": "cuda", "amd": "rocm", "intel": "xpu"}
_FLAVOURS_OF_DEVICE = {"cuda": ("cuda", "rocm"), "xpu": ("xpu",)}


class _GpuPlatform(Platform):
    doctor_check = "targets.gpu.examine:examine_card"

    def is_likely(self) -> bool:
        return versions.torch_flavour() in _FLAVOURS_OF_DEVICE[self.kind]


class CudaPlatform(_GpuPlatform):
    kind = "cuda"
    device = "targets.gpu.cuda:CudaDevice"
    backends = {"cuda": _RECORDED, "compile:migraphx": "backends.compile:FoldingBackend"}
    backend_options = "cuda:plain"
    backend_packages = {"compile:migraphx": ("torch_migraphx", "torch_migraphx")}
    ray_resource = "GPU"
    debug_switches = {"CUDA_LAUNCH_BLOCKING": "1", "HIP_LAUNCH_BLOCKING": "1"}
    doctor_backends = ("cuda", "compile")

    def findings(self, index: int, is_named: bool, installed: dict[str, str]) -> Iterator[Finding]:
        if flavour := versions.torch_flavour():
            yield _torch_build(self.kind if is_named else "auto", flavour)
        if flavour == "rocm":
            yield from _radeon_choice(index)


class XpuPlatform(_GpuPlatform):
    kind = "xpu"
    device = "targets.gpu.xpu:XpuDevice"
    backends = {"xpu": _RECORDED}
    backend_options = "xpu:plain"
    ray_resource = "GPU"
    doctor_backends = ("xpu",)

    def findings(self, index: int, is_named: bool, installed: dict[str, str]) -> Iterator[Finding]:
        if is_named and (flavour := versions.torch_flavour()):
            yield _torch_build(self.kind, flavour)


class MpsPlatform(_GpuPlatform):
    kind = "mps"
    device = "targets.gpu.mps:MpsDevice"
    has_cards = False
    doctor_backends = ("fx",)

    def is_likely(self) -> bool:
        return sys.platform == "darwin"


CUDA, XPU, MPS = CudaPlatform(), XpuPlatform(), MpsPlatform()


def _torch_build(kind: str, flavour: str) -> Finding:
    vendors = hardware.vendors()
    radeons = hardware.radeons()
    if kind == "auto" and flavour != "rocm" and radeons and all(gpu.integrated for gpu in radeons):
        vendors.discard("amd")  # Graphics inside the processor are no reason to change torch.
    gpus = sorted(vendors & _FLAVOUR_OF_VENDOR.keys())
    wanted = [_FLAVOUR_OF_VENDOR[vendor] for vendor in gpus]
    detail = f"torch is a {flavour} build; GPUs on the PCI bus: {', '.join(gpus) or 'none'}"
    if kind != "auto" and flavour not in _FLAVOURS_OF_DEVICE[kind]:
        return problem("torch build", "fail", f"{detail}; it cannot use --device {kind}", "wrong_wheel_or_driver")
    # Intel's integrated GPU is not among the vendors, so an xpu build may be right whatever else is present.
    if wanted and flavour not in (*wanted, "xpu") and not vendors & {"gaudi", "tenstorrent"}:
        fix = f"Install the {' or '.join(wanted)} build of torch (see pytorch.org), or choose --device cpu."
        return problem("torch build", "warn" if kind == "auto" else "fail", detail, "wrong_wheel_or_driver", fix)
    return Finding("torch build", "ok", detail)


def _radeon_choice(index: int) -> Iterator[Finding]:
    present = visible = hardware.radeons()
    first_filter = os.environ.get("ROCR_VISIBLE_DEVICES")
    for choice in (first_filter, os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))):
        if choice is not None:
            numbers = [part.strip() for part in choice.split(",")]
            visible = [visible[int(n)] for n in numbers if n.isdecimal() and int(n) < len(visible)]
    if index >= len(visible):
        return
    chosen = visible[index]
    discrete = next((gpu for gpu in present if not gpu.integrated), None)
    if chosen.integrated and discrete:
        detail = f"ROCm would use the integrated {chosen.architecture}, not the discrete {discrete.architecture}"
        fix = f"Set HIP_VISIBLE_DEVICES={discrete.index}{' and unset ROCR_VISIBLE_DEVICES' if first_filter else ''}."
        yield problem("GPU choice", "warn", detail, "rocm_igpu_selected", fix)
    else:
        yield Finding("GPU choice", "ok", f"ROCm will use the {chosen.architecture}")

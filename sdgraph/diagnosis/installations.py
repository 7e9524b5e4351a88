"""Quick checks of the vendors' software, which `sdgraph doctor` and every job make before torch is imported."""

import importlib.util
import os
import re
from collections.abc import Iterator
from pathlib import Path

from . import hardware, versions
from .finding import Finding, Status, problem

_FLAVOUR_OF_VENDOR = {"nvidia": "cuda", "amd": "rocm", "intel": "xpu"}
FLAVOURS_OF_DEVICE = {"cuda": ("cuda", "rocm"), "xpu": ("xpu",)}


def is_intels_torch(version: str) -> bool:
    """Whether torch is the build that comes with Gaudi's software, the only one with a lazy mode."""
    return version.partition("+")[2].startswith(("git", "hpu"))


def gaudi_findings(installed: dict[str, str], severity: Status) -> Iterator[Finding]:
    if not hardware.installed("habana_frameworks"):
        fix = "Install Intel's Gaudi software with its build of torch, or use Intel's Gaudi container."
        yield problem("Gaudi bridge", severity, "habana_frameworks is not installed", "wrong_wheel_or_driver", fix)
        return
    torch = installed.get("torch", "unknown")
    detail = f"bridge {installed.get('habana-torch-plugin', 'of unknown version')}, torch {torch}"
    needed = _torch_release_of_bridge()
    if needed and "torch" in installed and needed != versions.release_of(torch):
        fix = "Install the torch that came with this Gaudi release; installing another package may have replaced it."
        yield problem("Gaudi bridge", severity, f"{detail}; the bridge needs torch {needed}", "version_skew", fix)
    else:
        yield Finding("Gaudi bridge", "ok", detail)

    libraries = [path for path in os.environ.get("GC_KERNEL_PATH", "").split(":") if path]
    missing = [path for path in libraries if not os.path.exists(path)]
    if missing or not libraries:
        detail = f"names {', '.join(missing)}, which does not exist" if missing else "is not set"
        yield problem("Gaudi kernels", "warn", f"GC_KERNEL_PATH {detail}", "hpu_kernel_path")
    else:
        yield Finding("Gaudi kernels", "ok", ", ".join(libraries))

    mode = os.environ.get("PT_HPU_LAZY_MODE")
    if mode == "0" and is_intels_torch(torch):
        fix = "For HPU graphs unset PT_HPU_LAZY_MODE, or set it to 1."
        yield problem("Gaudi mode", "warn", "PT_HPU_LAZY_MODE=0: eager mode has no HPU graphs", "hpu_lazy_mode", fix)
    elif mode == "1" and not is_intels_torch(torch):
        yield problem("Gaudi mode", "warn", f"lazy mode needs Intel's build of torch, not {torch}", "hpu_lazy_mode")
    else:
        yield Finding("Gaudi mode", "ok", f"PT_HPU_LAZY_MODE={mode}" if mode else "left to sdgraph")


def _torch_release_of_bridge() -> str | None:
    """Read the file that the bridge itself compares with torch's version when it is imported."""
    spec = importlib.util.find_spec("habana_frameworks")
    for folder in (spec and spec.submodule_search_locations) or ():
        try:
            text = Path(folder, "torch", "required_version.txt").read_text(errors="replace")
        except OSError:
            continue
        if match := re.search(r"\d+\.\d+", text):
            return match[0]
    return None


def torch_build_finding(kind: str, flavour: str) -> Finding:
    vendors = hardware.vendors()
    radeons = hardware.radeons()
    if kind == "auto" and flavour != "rocm" and radeons and all(gpu.integrated for gpu in radeons):
        vendors.discard("amd")  # Graphics inside the processor are no reason to change torch.
    gpus = sorted(vendors & _FLAVOUR_OF_VENDOR.keys())
    wanted = [_FLAVOUR_OF_VENDOR[vendor] for vendor in gpus]
    detail = f"torch is a {flavour} build; GPUs on the PCI bus: {', '.join(gpus) or 'none'}"
    if kind != "auto" and flavour not in FLAVOURS_OF_DEVICE[kind]:
        return problem("torch build", "fail", f"{detail}; it cannot use --device {kind}", "wrong_wheel_or_driver")
    # Intel's integrated GPU is not among the vendors, so an xpu build may be right whatever else is present.
    if wanted and flavour not in (*wanted, "xpu") and not vendors & {"gaudi", "tenstorrent"}:
        fix = f"Install the {' or '.join(wanted)} build of torch (see pytorch.org), or choose --device cpu."
        return problem("torch build", "warn" if kind == "auto" else "fail", detail, "wrong_wheel_or_driver", fix)
    return Finding("torch build", "ok", detail)


def radeon_findings(index: int) -> Iterator[Finding]:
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

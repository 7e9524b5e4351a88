import importlib.util
import logging
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from sdgraph.diagnosis import hardware, versions
from sdgraph.diagnosis.finding import Finding, Status, problem
from sdgraph.host.disk_cache import DiskCache
from sdgraph.runtime.targets.platform import Platform

log = logging.getLogger("sdgraph")

GAUDI_KERNELS = "/usr/lib/habanalabs/libtpc_kernels.so"
_RECIPE_CACHE_MB = 1024


class GaudiPlatform(Platform):
    kind = "hpu"
    device = "targets.gaudi.device:GaudiDevice"
    backends = {"hpu": "backends.device_graph:DeviceGraphBackend"}
    backend_options = "hpu:plain"
    package = "habana_frameworks"
    visibility = "HABANA_VISIBLE_MODULES"
    ray_resource = "HPU"
    debug_switches = {"LOG_LEVEL_ALL_PT": "1", "LOG_LEVEL_ALL": "4", "ENABLE_CONSOLE": "true"}
    doctor_backends = ("hpu",)
    cause_of_no_replay = "hpu_lazy_mode"

    def card_variables(self, number: str) -> dict[str, str]:
        return super().card_variables(number) | {"HLS_MODULE_ID": number}

    def log_folders(self) -> list[Path]:
        chosen = os.environ.get("HABANA_LOGS")
        folders = [chosen] if chosen else ["~/.habana_logs", "/var/log/habana_logs"]
        return [Path(os.path.expanduser(folder)) for folder in folders]

    def findings(self, index: int, is_named: bool, installed: dict[str, str]) -> Iterator[Finding]:
        if is_named or self.is_likely() or "gaudi" in hardware.vendors():
            yield from _gaudi(installed, "fail" if is_named else "warn")

    def prepare(self, use_graph: bool, backend: str) -> None:
        if not self.is_likely():
            return
        if not os.environ.get("GC_KERNEL_PATH") and os.path.isfile(GAUDI_KERNELS):
            os.environ["GC_KERNEL_PATH"] = GAUDI_KERNELS
            log.warning("GC_KERNEL_PATH was not set, and Gaudi can't compile without it; set it to %s", GAUDI_KERNELS)
        # The bridge takes any free card unless HLS_MODULE_ID is set, even if only one card is visible.
        if (module := os.environ.get("HABANA_VISIBLE_MODULES", "").strip()).isdecimal():
            os.environ.setdefault("HLS_MODULE_ID", module)
        if "habana_frameworks.torch" in sys.modules:
            return  # its mode is fixed, and a variable that now said otherwise would mislead the bridge itself
        if not _is_intels_torch(versions.library_versions().get("torch", "")):
            os.environ.setdefault("PT_HPU_LAZY_MODE", "0")  # older bridges default to lazy mode, and refuse this torch
        elif use_graph:
            os.environ.setdefault("PT_HPU_LAZY_MODE", "0" if backend.startswith("compile") else "1")
        if "," not in str(DiskCache().root):
            DiskCache().lend_folder("PT_HPU_RECIPE_CACHE_CONFIG", "gaudi", f",false,{_RECIPE_CACHE_MB}")


GAUDI = GaudiPlatform()


def _is_intels_torch(version: str) -> bool:
    """Whether torch is the build that comes with Gaudi's software, the only one with a lazy mode."""
    return version.partition("+")[2].startswith(("git", "hpu"))


def _gaudi(installed: dict[str, str], severity: Status) -> Iterator[Finding]:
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
    if mode == "0" and _is_intels_torch(torch):
        fix = "For HPU graphs unset PT_HPU_LAZY_MODE, or set it to 1."
        yield problem("Gaudi mode", "warn", "PT_HPU_LAZY_MODE=0: eager mode has no HPU graphs", "hpu_lazy_mode", fix)
    elif mode == "1" and not _is_intels_torch(torch):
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

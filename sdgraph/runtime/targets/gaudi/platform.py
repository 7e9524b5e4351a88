import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from sdgraph.diagnosis import hardware, installations, versions
from sdgraph.diagnosis.finding import Finding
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
            yield from installations.gaudi_findings(installed, "fail" if is_named else "warn")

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
        if not installations.is_intels_torch(versions.library_versions().get("torch", "")):
            os.environ.setdefault("PT_HPU_LAZY_MODE", "0")  # older bridges default to lazy mode, and refuse this torch
        elif use_graph:
            os.environ.setdefault("PT_HPU_LAZY_MODE", "0" if backend.startswith("compile") else "1")
        if "," not in str(DiskCache().root):
            DiskCache().lend_folder("PT_HPU_RECIPE_CACHE_CONFIG", "gaudi", f",false,{_RECIPE_CACHE_MB}")


GAUDI = GaudiPlatform()

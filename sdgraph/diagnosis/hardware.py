"""What the kernel says about the accelerators present. Takes milliseconds and opens no device."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass
from pathlib import Path

ROOT = Path("/")

_DISPLAY_CLASS, _ACCELERATOR_CLASS = "0x03", "0x12"
_GPU_VENDORS = {"0x10de": "nvidia", "0x1002": "amd", "0x8086": "intel"}
_OTHER_VENDORS = {"0x1da3": "gaudi", "0x1e52": "tenstorrent"}
_INTEL_INTEGRATED = ("0x8086", "0000:00:02.0")
_INTEGRATED_RADEONS = frozenset(
    {"gfx902", "gfx909", "gfx90c", "gfx1013", "gfx1033", "gfx1035", "gfx1036", "gfx1037", "gfx1103"}
    | {"gfx1150", "gfx1151", "gfx1152", "gfx1153"}
)


@dataclass(frozen=True)
class Radeon:
    index: int
    architecture: str

    @property
    def integrated(self) -> bool:
        return self.architecture in _INTEGRATED_RADEONS


def vendors() -> set[str]:
    """Return which of nvidia, amd, intel, gaudi and tenstorrent have a card on the PCI bus.

    Intel's integrated graphics are left out: most machines that mean to run on the CPU have them.
    """
    found = set()
    for folder in _children("sys/bus/pci/devices"):
        vendor = _read(folder / "vendor")
        if vendor in _OTHER_VENDORS:
            found.add(_OTHER_VENDORS[vendor])
        elif vendor in _GPU_VENDORS and (vendor, folder.name) != _INTEL_INTEGRATED:
            pci_class = _read(folder / "class")[:4]
            # Instinct cards call themselves accelerators; so does the NPU of an Intel laptop, which is no GPU.
            if pci_class == _DISPLAY_CLASS or (pci_class == _ACCELERATOR_CLASS and vendor == "0x1002"):
                found.add(_GPU_VENDORS[vendor])
    return found


def radeons() -> list[Radeon]:
    """Return AMD's GPUs in the order in which ROCm numbers them."""
    found: list[Radeon] = []
    for node in sorted(_children("sys/class/kfd/kfd/topology/nodes"), key=lambda path: (len(path.name), path.name)):
        properties = dict(line.partition(" ")[::2] for line in _read(node / "properties").splitlines())
        version = properties.get("gfx_target_version", "0")
        if version.isdecimal() and int(version):  # Processors are nodes too, with version 0.
            number = int(version)
            found.append(Radeon(len(found), f"gfx{number // 10000}{number // 100 % 100:x}{number % 100:x}"))
    return found


def installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def facts() -> dict[str, str]:
    """Return the facts that the catalogue's `environment` may name beside real variables."""
    return {"integrated_beside_discrete": "yes" if len({gpu.integrated for gpu in radeons()}) == 2 else "no"}


def _children(folder: str) -> list[Path]:
    try:
        return list((ROOT / folder).iterdir())
    except OSError:
        return []


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""

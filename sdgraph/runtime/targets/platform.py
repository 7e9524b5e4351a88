"""A kind of device, as far as it is known before torch is imported."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from sdgraph.diagnosis import hardware
from sdgraph.diagnosis.finding import Finding


class Platform:
    """Code that needs torch is named as `module:attribute`, under `sdgraph.runtime`, and imported on demand."""

    kind: str
    device: str  # the name of its Device class
    backends: Mapping[str, str] = {}  # the classes of its own backends, and of its variants of `fx` and `compile`
    backend_options = ""  # a regular expression for further backend names, such as `cuda:plain`
    backend_packages: Mapping[str, tuple[str, str]] = {}  # what a backend imports, and what to install for that
    package: str | None = None  # the vendor's plug-in for torch, which reads its settings at import
    is_accelerator = True
    has_cards = True  # a machine may have several numbered devices of this kind
    visibility: str | None = None  # the variable that limits a process to one card, if it would claim all of them
    ray_resource: str | None = None
    debug_switches: Mapping[str, str] = {}  # the variables that make the vendor's software log more
    doctor_backends: tuple[str, ...]  # those that `sdgraph doctor` tries
    doctor_check: str | None = None  # the name of a function that examines the card, before `doctor` captures anything
    cause_of_no_replay = "unknown"  # the diagnosis that `doctor` gives if a capture didn't replay

    def is_likely(self) -> bool:
        """Whether its software is installed."""
        return self.package is None or hardware.installed(self.package)

    def prepare(self, use_graph: bool, backend: str) -> None:
        """Set what its software reads at import. The user's own settings win."""

    def card_variables(self, number: str) -> dict[str, str]:
        return {self.visibility: number} if self.visibility else {}

    def findings(self, index: int, is_named: bool, installed: dict[str, str]) -> Iterable[Finding]:
        """Quick checks of the installation. `is_named` is False if the user has only said `--device auto`."""
        return ()

    def log_folders(self) -> list[Path]:
        return []

"""A kind of device, as far as it is known before torch is imported."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

from sdgraph.diagnosis import hardware
from sdgraph.diagnosis.finding import Finding


class Platform:
    """Code that needs torch is named as `module:attribute`, under `sdgraph.runtime`, and imported on demand."""

    kind: str
    device: str  # its Device class
    backends: Mapping[str, str] = {}  # its own, and its variants of the general ones
    backend_options = ""  # a pattern of further names, such as `cuda:plain`
    backend_packages: Mapping[str, tuple[str, str]] = {}  # what a backend imports, and what to install for that
    package: str | None = None  # the vendor's plug-in for torch, which reads its settings at import
    is_accelerator = True
    has_cards = True  # there may be several
    visibility: str | None = None  # the variable that shows a process one card, if it would claim all that it sees
    ray_resource: str | None = None
    debug_switches: Mapping[str, str] = {}
    doctor_backends: tuple[str, ...]
    doctor_check: str | None = None  # a look at the card itself, before anything is captured
    cause_of_no_replay = "unknown"

    def is_likely(self) -> bool:
        """Whether its software is installed."""
        return self.package is None or hardware.installed(self.package)

    def prepare(self, use_graph: bool, backend: str) -> None:
        """Set what its software reads at import. The user's own settings win."""

    def card_variables(self, number: str) -> dict[str, str]:
        return {self.visibility: number} if self.visibility else {}

    def findings(self, index: int, is_named: bool, installed: dict[str, str]) -> Iterable[Finding]:
        """Checks that take milliseconds. If it is not named, `--device auto` may or may not choose it."""
        return ()

    def log_folders(self) -> list[Path]:
        return []

"""The vendors' own debugging switches and log files."""

from __future__ import annotations

import os
import time
from pathlib import Path

from sdgraph.runtime.targets.platforms import candidates

_MOST_FILES, _MOST_LINES, _MOST_BYTES = 3, 40, 16_000
_OLDEST_SECONDS = 3600


def debug_variables(device: str) -> dict[str, str]:
    """Return the switches to add to a new process's environment. Those that the user has set are left out."""
    switches = (pair for platform in candidates(device) for pair in platform.debug_switches.items())
    return {name: value for name, value in switches if name not in os.environ}


def vendor_log_tail(device: str) -> str:
    """Return the end of the vendor's newest logs. Older ones would describe some other run."""
    recent: list[tuple[float, Path]] = []
    for folder in {folder for platform in candidates(device) for folder in platform.log_folders()}:
        for path in _log_files(folder):
            try:
                status = path.stat()
            except OSError:
                continue
            if path.is_file() and status.st_size and time.time() - status.st_mtime < _OLDEST_SECONDS:
                recent.append((status.st_mtime, path))
    tails = ((path, _tail(path)) for _, path in sorted(recent)[-_MOST_FILES:])
    return "\n".join(f"==> {path} <==\n{tail}" for path, tail in tails if tail)


def _log_files(folder: Path) -> list[Path]:
    try:
        return [*folder.glob("*.log"), *folder.glob("*/*.log"), *folder.glob("*_log.txt")]
    except OSError:
        return []


def _tail(path: Path) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _MOST_BYTES))
            return "\n".join(file.read(_MOST_BYTES).decode(errors="replace").splitlines()[-_MOST_LINES:])
    except OSError:
        return ""

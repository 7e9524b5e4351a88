"""The vendors' own debugging switches and log files."""

from __future__ import annotations

import os
import time
from pathlib import Path

from sdgraph.diagnosis import hardware, versions

_SWITCHES = {
    "hpu": {"LOG_LEVEL_ALL_PT": "1", "LOG_LEVEL_ALL": "4", "ENABLE_CONSOLE": "true"},
    "tt": {"TT_METAL_WATCHER": "10", "TT_METAL_WATCHER_APPEND": "1"},
    "cuda": {"CUDA_LAUNCH_BLOCKING": "1", "HIP_LAUNCH_BLOCKING": "1"},
    "xla": {"PT_XLA_DEBUG_LEVEL": "2"},
}
_MOST_FILES, _MOST_LINES, _MOST_BYTES = 3, 40, 16_000
_OLDEST_SECONDS = 3600


def debug_variables(device: str) -> dict[str, str]:
    """Return the switches to add to a new process's environment. Those that the user has set are left out."""
    return {
        name: value
        for kind in _kinds(device)
        for name, value in _SWITCHES.get(kind, {}).items()
        if name not in os.environ
    }


def vendor_log_tail(device: str) -> str:
    """Return the end of the vendor's newest logs. Older ones would describe some other run."""
    recent: list[tuple[float, Path]] = []
    for folder in {folder for kind in _kinds(device) for folder in _log_folders(kind)}:
        for path in _log_files(folder):
            try:
                status = path.stat()
            except OSError:
                continue
            if path.is_file() and status.st_size and time.time() - status.st_mtime < _OLDEST_SECONDS:
                recent.append((status.st_mtime, path))
    tails = ((path, _tail(path)) for _, path in sorted(recent)[-_MOST_FILES:])
    return "\n".join(f"==> {path} <==\n{tail}" for path, tail in tails if tail)


def _kinds(device: str) -> list[str]:
    kind = device.partition(":")[0]
    if kind != "auto":
        return [kind]
    possible = {
        "hpu": hardware.installed("habana_frameworks"),
        "tt": hardware.installed("pjrt_plugin_tt"),
        "cuda": versions.torch_flavour() in ("cuda", "rocm"),
    }
    return [kind for kind, present in possible.items() if present]


def _log_folders(kind: str) -> list[Path]:
    if kind == "hpu":
        chosen = os.environ.get("HABANA_LOGS")
        folders = [chosen] if chosen else ["~/.habana_logs", "/var/log/habana_logs"]
        return [Path(os.path.expanduser(folder)) for folder in folders]
    if kind == "tt":
        roots = (os.environ.get("TT_METAL_LOGS_PATH"), os.environ.get("TT_METAL_HOME"), ".")
        return [Path(os.path.abspath(root), "generated", "watcher") for root in roots if root]
    return []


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

"""The checks that are cheap enough to run before every checkpoint is read. They import no torch."""

from __future__ import annotations

import getpass
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from sdgraph.diagnosis import versions
from sdgraph.diagnosis.finding import Finding, problem
from sdgraph.host.paths import cache_dir
from sdgraph.runtime.targets.platforms import AUTOMATIC, PLATFORMS, parse_device

_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "MIOPEN_USER_DB_PATH")
_LEAST_FREE_BYTES = 100 * 2**20


def cheap_checks(device: str) -> list[Finding]:
    """Check what matters for this device ("auto", or a name with or without ":N")."""
    kind, index = parse_device(device)
    installed = versions.library_versions()
    findings = [_libraries(installed), *_cache_folders()]
    for platform in AUTOMATIC if kind == "auto" else [PLATFORMS[kind]]:
        findings.extend(platform.findings(index or 0, kind != "auto", installed))
    return findings


def _libraries(installed: dict[str, str]) -> Finding:
    if clashes := versions.conflicts(installed):
        return problem("library versions", "warn", "; ".join(clashes), "version_skew")
    return Finding("library versions", "ok", ", ".join(f"{name} {version}" for name, version in installed.items()))


def _cache_folders() -> Iterator[Finding]:
    folders = {"cache folder": cache_dir()}
    folders.update({name: Path(os.environ[name]).absolute() for name in _CACHE_VARIABLES if os.environ.get(name)})
    for name, folder in folders.items():
        if reason := _why_unusable(folder):
            yield problem(name, "warn", f"{folder} {reason}", "cache_dir_unusable")
        else:
            yield Finding(name, "ok", str(folder))
    try:
        getpass.getuser()
    except (KeyError, OSError):
        detail = "this user has no name, and torch names a cache folder after it"
        yield problem("user name", "warn", detail, "cache_dir_unusable", "Set USER to any name.")


def _why_unusable(folder: Path) -> str | None:
    """Try the folder, or the one in which it would be made; nothing is left behind."""
    try:
        nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        with tempfile.TemporaryFile(dir=nearest):
            pass
        if hasattr(os, "ST_NOEXEC") and os.statvfs(nearest).f_flag & os.ST_NOEXEC:
            return "is on a noexec mount, so compiled kernels cannot be loaded from it"
        free = shutil.disk_usage(nearest).free
    except OSError as error:
        return f"cannot be written: {error.strerror}"
    return f"has only {free // 2**20} MB free" if free < _LEAST_FREE_BYTES else None

"""Where the bundled files and the cache are."""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs

_PACKAGE = Path(__file__).resolve().parents[1]


def bundled(folder: str, name: str) -> Path:
    """Return a file of `ckpt/` or `configs/`, in a wheel or in a checkout."""
    installed = _PACKAGE / f"_{folder}"
    return (installed if installed.is_dir() else _PACKAGE.parent / folder) / name


def cache_dir() -> Path:
    return Path(os.environ.get("SDGRAPH_CACHE_DIR") or platformdirs.user_cache_dir("sdgraph")).expanduser().absolute()

"""Where the bundled files and the cache are."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

import platformdirs

from sdgraph._errors import InputError

_PACKAGE = Path(__file__).resolve().parents[1]


def bundled(folder: str, name: str) -> Path:
    """Return a file of `ckpt/` or `configs/`, in a wheel or in a checkout."""
    installed = _PACKAGE / f"_{folder}"
    return (installed if installed.is_dir() else _PACKAGE.parent / folder) / name


def user_path(name: Any) -> Path:
    """Expand `~` in a path that a user gave. It need not exist, but an invalid or inaccessible one is an InputError."""
    try:
        path = Path(name).expanduser()
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            path.stat()
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        reason = "~ must be followed by / or a user's name" if isinstance(error, RuntimeError) else error
        raise InputError(f"can't use {str(name)[:80]!r} as a path: {getattr(error, 'strerror', reason)}") from error
    return path


def cache_dir() -> Path:
    return Path(os.environ.get("SDGRAPH_CACHE_DIR") or platformdirs.user_cache_dir("sdgraph")).expanduser().absolute()

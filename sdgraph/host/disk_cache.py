"""Graphs, check results and compiled kernels on disk. It imports no torch.

An entry is one file: a line of JSON with a label and the payload's checksum, then the payload.
Files appear by rename, so readers need no lock. Trouble with the cache costs time and one warning.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import hashlib
import importlib.metadata
import json
import logging
import os
import re
import shutil
import stat
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import filelock

from .files import write_over
from .paths import cache_dir

log = logging.getLogger("sdgraph")
T = TypeVar("T")

FORMAT = 1
DEFAULT_LIMIT_MB = 2048
_ENTRIES, _VENDORS = "graph-cache", "vendor-caches"
_ENTRY_NAME = re.compile(r"[a-z]+-[0-9a-f]{32}")
_IN_USE, _ABANDONED_SECONDS = "in-use", 600
_warned: set[Path] = set()
_folder_locks: dict[Path, filelock.BaseFileLock] = {}  # this process's lock for each vendor's folder that it uses


class CacheFile(NamedTuple):
    path: Path
    kind: str
    label: str
    size: int


@functools.cache
def _versions() -> str:
    """Everything that decides what a graph means: the libraries, and sdgraph's own source."""
    found = []
    for name in ("torch", "diffusers", "transformers"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(importlib.metadata.version(name))
    package, source = Path(__file__).parents[1], hashlib.sha256()
    for file in sorted(package.rglob("*")):
        if file.suffix in (".py", ".c", ".h"):
            source.update(file.read_bytes())
    return f"{FORMAT} {found} {source.hexdigest()}"


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr((_versions(), parts)).encode(errors="replace")).hexdigest()[:32]


class DiskCache:
    def __init__(self) -> None:
        self.root = cache_dir()
        named = os.environ.get("SDGRAPH_SHIPPED_CACHE")
        # A read-only cache; its files are trusted because the user named it.
        self.shipped = Path(named).expanduser() if named else None
        if self.shipped and not self.shipped.is_dir():
            self._warn_once(self.shipped, FileNotFoundError("SDGRAPH_SHIPPED_CACHE names no folder"))

    def read(self, kind: str, key: str) -> bytes | None:
        name = f"{kind}-{key}"
        try:
            if self.shipped and (self.shipped / name).exists():
                return _payload(self.shipped / name)
        except (OSError, ValueError) as error:
            self._warn_once(self.shipped, error)
        try:
            payload = _payload(path := self._private_folder(_ENTRIES) / name)
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            self._warn(error)
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # eviction goes by last use
        return payload

    def write(self, kind: str, key: str, payload: bytes, label: str) -> None:
        name = f"{kind}-{key}"
        header = json.dumps({"format": FORMAT, "label": label, "sha256": _checksum(name, payload)})
        try:
            folder = self._private_folder(_ENTRIES)
            write_over(folder / name, header.encode() + b"\n" + payload, 0o600)
            self._evict(folder)
        except OSError as error:
            self._warn(error)

    def read_json(self, kind: str, key: str, parse: Callable[[Any], T]) -> T | None:
        payload = self.read(kind, key)
        try:
            return None if payload is None else parse(json.loads(payload))
        except Exception as error:  # whatever went wrong, the caller can rebuild the entry
            self._warn(error)
            return None

    def write_json(self, kind: str, key: str, data: Any, label: str) -> None:
        self.write(kind, key, json.dumps(data, separators=(",", ":")).encode(), label)

    def lend_folder(self, variable: str, name: str, suffix: str = "") -> None:
        """Point a vendor's cache variable at a folder in this cache, unless the user has set the variable."""
        present = os.environ.get(variable, "").removesuffix(suffix)
        # A folder under _VENDORS was set by this process or its parent, and not by the user.
        if present and Path(present).parent.name != _VENDORS:
            return
        try:
            _remove_abandoned(parent := self._private_folder(_VENDORS))
            folder = parent / name
            if not _is_in_use(folder) and _usage(folder)[1] > _limit():
                _remove(folder)  # its files depend on each other, so they can't be evicted one by one
            _mark_in_use(folder)
            folder.mkdir(exist_ok=True)
        except OSError as error:
            self._warn(error)
            os.environ.pop(variable, None)
        else:
            os.environ[variable] = f"{folder}{suffix}"

    @contextlib.contextmanager
    def scratch_folder(self) -> Iterator[str]:
        """A private temporary folder, under the cache if possible: /tmp often forbids loading code."""
        # Errors of the clean-up are ignored, because Windows can't delete a library that is loaded.
        try:
            _remove_abandoned(parent := self._private_folder(_ENTRIES))
            scratch = tempfile.TemporaryDirectory(dir=parent, prefix=".partial-", ignore_cleanup_errors=True)
        except OSError as error:
            self._warn(error)
            scratch = tempfile.TemporaryDirectory(prefix="sdgraph-", ignore_cleanup_errors=True)
        with scratch as folder, filelock.FileLock(Path(folder, _IN_USE)):
            yield folder

    def why_unusable(self) -> str | None:
        """Try to write a file and read it back. Return the reason if that fails, and otherwise None."""
        try:
            with tempfile.TemporaryFile(dir=self._private_folder(_ENTRIES)) as file:
                file.write(payload := os.urandom(1 << 20))
                file.seek(0)
                return None if file.read() == payload else "what was written doesn't read back"
        except OSError as error:
            return str(error.strerror or error)

    def entries(self) -> list[CacheFile]:
        found = []
        for path in sorted(self.root.glob(f"{_ENTRIES}/[!.]*")):
            try:
                with path.open("rb") as file:
                    label = str(json.loads(file.readline())["label"])
            except FileNotFoundError:  # another process has just removed it
                continue
            except (OSError, ValueError, KeyError, TypeError):
                label = "(damaged)"
            found.append(CacheFile(path, path.name.partition("-")[0], label, _usage(path)[1]))
        vendors = sorted(self.root.glob(f"{_VENDORS}/[!.]*"))
        return found + [CacheFile(path, "vendor", path.name, _usage(path)[1]) for path in vendors]

    def export_to(self, folder: Path) -> int:
        """Copy the entries to where every user can read them. Return how many."""
        entries = [entry.path for entry in self.entries() if entry.kind != "vendor" and entry.label != "(damaged)"]
        if not folder.exists():
            folder.mkdir(parents=True)
            folder.chmod(0o755)
        count = 0
        for path in entries:
            try:
                data = path.read_bytes()
            except FileNotFoundError:  # another process has just removed it
                continue
            write_over(folder / path.name, data)
            (folder / path.name).chmod(0o644)
            count += 1
        return count

    def import_from(self, folder: Path) -> int:
        """Raises ValueError, and copies nothing, if an entry is damaged."""
        paths = sorted(path for path in folder.iterdir() if _ENTRY_NAME.fullmatch(path.name))
        for path in paths:
            _payload(path)
        for path in paths:
            write_over(self._private_folder(_ENTRIES) / path.name, path.read_bytes(), 0o600)
        return len(paths)

    def clear(self) -> list[Path]:
        """Remove what sdgraph put here, and nothing else: the folder may be shared.

        Other processes may be using the cache, so the files that they are still writing stay. So does a vendor's
        folder while a running process has it, since the vendor's code expects to find its files again. Returns those
        vendors' folders.
        """
        in_use = []
        for name in (_ENTRIES, _VENDORS):
            if not (folder := self.root / name).exists():
                continue
            if not _is_private(folder):  # no process uses such a folder, and the next makes a private one
                _remove(folder)
                continue
            _remove_abandoned(folder)
            for path in folder.glob("[!.]*"):
                if _is_in_use(path):
                    in_use.append(path)
                else:
                    _remove(path)
        return in_use

    def _private_folder(self, name: str) -> Path:
        folder = self.root / name
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        if not _is_private(folder):
            raise PermissionError(f"{folder} is writable by other users")
        return folder

    def _evict(self, folder: Path) -> None:
        _remove_abandoned(folder)
        total = 0
        for (_, size), path in sorted(((_usage(path), path) for path in folder.glob("[!.]*")), reverse=True):
            total += size
            if total > _limit():
                path.unlink(missing_ok=True)

    def _warn(self, error: Exception) -> None:
        # A container with a shipped cache may have no writable folder.
        if not (self.shipped and isinstance(error, OSError)):
            self._warn_once(self.root, error)

    def _warn_once(self, folder: Any, error: Exception) -> None:
        if folder not in _warned:
            _warned.add(folder)
            log.warning(
                "the cache in %s is damaged or can't be used (%s), which only costs time. "
                "`sdgraph cache clear` empties it; SDGRAPH_CACHE_DIR moves it.",
                folder,
                error,
            )


def _is_private(folder: Path) -> bool:
    """Kernels are loaded from the cache, so nobody else may be able to write to it."""
    status = folder.stat()
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return not hasattr(os, "getuid") or (status.st_uid == os.getuid() and not is_shared)


def _remove(path: Path) -> None:
    """A folder is renamed first, so that a process which writes under its name can't refill it during the removal."""
    with contextlib.suppress(FileNotFoundError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path.rename(path.with_name(f".partial-{uuid.uuid4().hex}")), ignore_errors=True)
        else:
            path.unlink()


def _mark_in_use(folder: Path) -> None:
    """Tell other processes that this one uses a vendor's folder, by a lock that it holds until it ends."""
    if folder not in _folder_locks or not os.path.exists(_folder_locks[folder].lock_file):
        mark = tempfile.mkdtemp(dir=folder.parent, prefix=f".partial-{folder.name}-")
        _folder_locks[folder] = filelock.FileLock(Path(mark, _IN_USE), thread_local=False)
        _folder_locks[folder].acquire()


def _is_in_use(folder: Path) -> bool:
    """Whether a process has locked this vendor's folder.

    Call `_remove_abandoned` first, to drop dead processes' locks.
    """
    return any(folder.parent.glob(f".partial-{glob.escape(folder.name)}-*/{_IN_USE}"))


def _remove_abandoned(folder: Path) -> None:
    """Remove the temporary files of killed processes.

    A live process either holds the lock in its temporary folder, or made that folder a moment ago.
    """
    for path in folder.glob(".*partial*"):
        with contextlib.suppress(OSError):  # includes filelock.Timeout
            is_locked = (path / _IN_USE).exists()
            if time.time() - path.stat().st_mtime < (1 if is_locked else _ABANDONED_SECONDS):
                continue
            if is_locked:
                filelock.FileLock(path / _IN_USE, timeout=0).acquire().lock.release()
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _limit() -> int:
    setting = os.environ.get("SDGRAPH_CACHE_MB", "")
    return (int(setting) if setting.isdigit() else DEFAULT_LIMIT_MB) << 20


def _payload(path: Path) -> bytes:
    header, _, payload = path.read_bytes().partition(b"\n")
    with contextlib.suppress(ValueError, KeyError, TypeError):
        if json.loads(header)["sha256"] == _checksum(path.name, payload):
            return payload
    raise ValueError(f"{path.name} is damaged")


def _checksum(name: str, payload: bytes) -> str:
    return hashlib.sha256(name.encode() + payload).hexdigest()


def _usage(path: Path) -> tuple[float, int]:
    """Last use and size of a file or folder, which another process may be deleting."""
    try:
        files = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
        return path.stat().st_mtime, sum(file.stat().st_size for file in files)
    except OSError:
        return 0.0, 0

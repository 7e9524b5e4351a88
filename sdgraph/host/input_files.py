"""Content hashes of input files, which detect a file that changes during a run."""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path

from sdgraph._errors import InputError

from .disk_cache import DiskCache
from .files import file_identity

_WORTH_CACHING = 16 << 20  # bytes


def changed(path: object) -> InputError:
    return InputError(f"{path} has changed since it was first read; put the earlier file back, or start afresh")


def content_hash(path: Path) -> str:
    """A1111's model hash: the start of the SHA-256."""
    return OpenFile(path).hash()


def confirm(known: dict[str, str], seen: Mapping[str, str]) -> None:
    """Add the hashes in `seen` to `known`. Raise InputError if a known file now has a different hash."""
    for path, value in seen.items():
        if known.setdefault(path, value) != value:
            raise changed(path)


class OpenFile:
    """An open file descriptor with its hash. It refers to the same content if the path is replaced or deleted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._identity = file_identity(path)
            self._descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        except OSError as error:
            raise InputError(f"can't read {path}: {error.strerror}") from error
        weakref.finalize(self, os.close, self._descriptor)
        self._written, self._hash = self._last_write(), ""
        self._locks: dict[int, threading.Lock] = {}  # by process: a forked child may inherit one that is held

    def hash(self) -> str:
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if not self._hash:
                key = hashlib.sha256(repr(self._identity).encode()).hexdigest()[:32]
                is_large = self._written[0] > _WORTH_CACHING
                cached = DiskCache().read_json("hash", key, str) if is_large else None
                value = cached or self._read()
                if self._last_write() != self._written:
                    raise changed(self.path)
                if is_large and not cached:
                    DiskCache().write_json("hash", key, value, self.path.name)
                self._hash = value
            return self._hash

    def check(self) -> None:
        """Raise InputError if the file was written to in place, which changes the weights that are mapped from it."""
        if (written := self._last_write()) != self._written:
            if self.hash() != self._read():
                raise changed(self.path)
            self._written = written

    def is_current(self) -> bool:
        """Whether the path still has this content. A deleted file counts as current."""
        if not self.path.exists() or file_identity(self.path) == self._identity:
            return True
        with contextlib.suppress(InputError):
            return content_hash(self.path) == self.hash()
        return False

    def _last_write(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def _read(self) -> str:
        digest = hashlib.sha256()
        with open(self._descriptor, "rb", closefd=False) as file:
            file.seek(0)
            while block := file.read(1 << 22):
                digest.update(block)
        return digest.hexdigest()[:10]


class LoadedFiles:
    """The files of a model. They are hashed while it loads."""

    def __init__(self, paths: list[Path]) -> None:
        self._files = [OpenFile(path) for path in paths]
        threading.Thread(target=self._hash_ahead, daemon=True).start()

    def hashes(self) -> dict[str, str]:
        self.check()
        return {str(file.path): file.hash() for file in self._files}

    def check(self) -> None:
        for file in self._files:
            file.check()

    def are_current(self) -> bool:
        return all(file.is_current() for file in self._files)

    def _hash_ahead(self) -> None:
        for file in self._files:
            with contextlib.suppress(InputError, OSError):  # the error is raised again when the hash is needed
                file.hash()

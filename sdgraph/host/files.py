"""Atomic file writes: a reader, or a crash, never sees a partly written file."""

from __future__ import annotations

import contextlib
import errno
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path


def write_new(data: bytes, names: Iterable[Path]) -> Path:
    """Write under the first of `names` that doesn't exist, and return it. All the names must be in one folder."""
    names = iter(names)
    name = next(names)
    partial = name.with_name(f".{uuid.uuid4().hex}.partial")
    try:  # a file without a name leaves nothing behind, even if the process is killed
        descriptor = os.open(name.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
        source = Path(f"/proc/self/fd/{descriptor}")
    except (AttributeError, OSError):
        descriptor, source = os.open(partial, os.O_CREAT | os.O_WRONLY | getattr(os, "O_BINARY", 0), 0o666), partial
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
            if source == partial:
                file.close()  # Windows can't rename a file that is open
            while not _claim(source, name, descriptor if source != partial else None):
                name = next(names)
    finally:
        partial.unlink(missing_ok=True)
    return name


def _claim(source: Path, name: Path, descriptor: int | None) -> bool:
    """Give the temporary file this name. Return False if the name is taken."""
    try:
        if os.name == "nt":  # there, renaming never replaces a file, and needs no hard links
            source.rename(name)
        else:
            os.link(source, name, src_dir_fd=descriptor)  # with a descriptor, Python follows the /proc link
    except FileExistsError:
        return False
    except OSError as error:
        if descriptor is not None or error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        if name.exists():  # a file system without hard links
            return False
        source.rename(name)
    return True


def write_over(path: Path, content: str | bytes, mode: int = 0o666) -> None:
    """Create or replace the file atomically."""
    data = content.encode() if isinstance(content, str) else content
    if path.is_symlink() or (path.exists() and not path.is_file()):  # such as /dev/stdout
        path.write_bytes(data)
        return
    with replacing(path, mode) as partial:
        partial.write_bytes(data)


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Give a temporary file to write to. It takes the place of `path` only if the block ends without an error."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.touch(mode)
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def file_identity(path: Path) -> tuple[str, int, int, int]:
    """Return a cheap fingerprint that changes when the file is written to or replaced."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns

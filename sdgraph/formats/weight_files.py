"""Tells what a weights file is from its bytes, in milliseconds and without torch."""

from __future__ import annotations

import json
import mmap
import os
import zipfile
from pathlib import Path
from typing import Literal, NamedTuple

from sdgraph._errors import InputError

Format = Literal["safetensors", "gguf", "zip", "pickle"]

SUFFIXES = (".safetensors", ".ckpt", ".pt", ".pth", ".bin", ".gguf")

_LARGEST_HEADER = 100_000_000
_LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
_AGAIN = "download it again, and compare its size or hash"


def sniff(path: Path) -> Format:
    """Return the file's real format, whatever its name, or raise InputError."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            head = file.read(512)
    except OSError as error:
        hint = "; for a model on the Hugging Face hub, write hf:owner/repo" if not path.suffix else ""
        raise InputError(f"can't read {path}: {error.strerror or error}. Check the path{hint}") from error
    if not size:
        raise InputError(f"{path} is empty; {_AGAIN}")
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a git-LFS pointer, not the weights; run `git lfs pull`, or download the file")
    if head.startswith(b"GGUF"):
        from .gguf_header import read_header  # it imports numpy

        read_header(path)
        return "gguf"
    if head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= _LARGEST_HEADER:
        _check_safetensors(path, size)
        return "safetensors"
    if head.startswith(b"PK"):
        _check_zip(path)
        return "zip"
    if head.startswith(b"\x80") and _LEGACY_MAGIC in head[:32]:
        return "pickle"
    if head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        raise InputError(f"{path} is an HTML page, not a checkpoint; download the raw file, logged in if need be")
    raise InputError(f"{path} is neither a PyTorch checkpoint nor a safetensors file, nor GGUF; {_AGAIN}")


def can_map(path: Path) -> bool:
    """Some file systems, such as mergerfs and some network mounts, can't map a file into memory."""
    with path.open("rb") as file:
        try:
            mmap.mmap(file.fileno(), 1, access=mmap.ACCESS_READ).close()
        except (OSError, ValueError):  # the second is for an empty file
            return False
    return True


def files_under(folder: Path) -> list[Path]:
    """The weight files in a folder and its subfolders, linked ones too."""
    found, seen = list[Path](), set[str]()
    for parent, folders, names in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(parent))
        folders[:] = [name for name in sorted(folders) if os.path.realpath(os.path.join(parent, name)) not in seen]
        # macOS leaves a "._" file beside each one that it copies.
        found += [Path(parent, name) for name in sorted(names) if name.lower().endswith(SUFFIXES) and name[:2] != "._"]
    return found


def distinct_files(paths: list[Path]) -> list[Path]:
    """Leave out each path that leads, through a link, to the same file as an earlier one."""
    first = dict[Path, Path]()
    for path in paths:
        first.setdefault(path.resolve(), path)
    return list(first.values())


def metadata(path: Path) -> dict[str, str]:
    """Return the `__metadata__` of a safetensors file's header, or {} for any other format."""
    notes = json.loads(_header(path)).get("__metadata__") if sniff(path) == "safetensors" else None
    return notes if isinstance(notes, dict) else {}


class TensorEntry(NamedTuple):
    type: str  # as the file names it
    shape: tuple[int, ...]
    nbytes: int


def tensor_entries(path: Path) -> dict[str, TensorEntry]:
    """List the tensors of a safetensors or GGUF file, from its header."""
    if sniff(path) == "gguf":
        from .gguf_header import read_header

        return {key: TensorEntry(one.type, one.shape, one.nbytes) for key, one in read_header(path).tensors.items()}
    entries = {key: entry for key, entry in json.loads(_header(path)).items() if key != "__metadata__"}
    try:
        return {
            key: TensorEntry(
                str(one["dtype"]), tuple(map(int, one["shape"])), one["data_offsets"][1] - one["data_offsets"][0]
            )
            for key, one in entries.items()
        }
    except (ValueError, LookupError, TypeError, OverflowError) as error:
        raise InputError(f"{path} is truncated or damaged (its header doesn't parse); {_AGAIN}") from error


def _header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(int.from_bytes(file.read(8), "little"))


def _check_safetensors(path: Path, size: int) -> None:
    header = _header(path)
    try:
        entries = [entry for key, entry in json.loads(header).items() if key != "__metadata__"]
        needed = 8 + len(header) + max((int(entry["data_offsets"][1]) for entry in entries), default=0)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise InputError(f"{path} is truncated or damaged (its header doesn't parse); {_AGAIN}") from error
    if size < needed:
        raise InputError(f"{path} is truncated: it has {size:,} of {needed:,} bytes; {_AGAIN}")


def _check_zip(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise InputError(f"{path} is truncated or damaged (the index at its end is missing); {_AGAIN}") from error
    if "constants.pkl" in names:
        raise InputError(f"{path} is a TorchScript program, not a checkpoint; pass a file of weights")
    if "data.pkl" not in names:
        raise InputError(f"{path} is a zip archive, not a checkpoint; unpack it and pass the checkpoint inside")

"""Tells what a weights file is from its bytes, in milliseconds and without torch."""

from __future__ import annotations

import json
import zipfile
from pathlib import Path
from typing import Literal

from sdgraph._errors import InputError

Format = Literal["safetensors", "zip", "pickle"]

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
    raise InputError(f"{path} is neither a PyTorch checkpoint nor a safetensors file; {_AGAIN}")


def _check_safetensors(path: Path, size: int) -> None:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(length)
    try:
        entries = [entry for key, entry in json.loads(header).items() if key != "__metadata__"]
        needed = 8 + length + max((int(entry["data_offsets"][1]) for entry in entries), default=0)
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

"""Reads and checks the header of a GGUF file.

`gguf.GGUFReader` isn't used. It believes every count in the header, so a damaged file can keep it busy for hours, and
it takes ten seconds over a text encoder's vocabulary.
"""

from __future__ import annotations

import functools
import math
import os
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from sdgraph._errors import InputError
from sdgraph.host.files import file_identity

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # by GGUF's numbers of types
_STRING, _ARRAY = 8, 9
_MOST_ITEMS, _MOST_AXES, _LARGEST_HEADER = 1 << 21, 8, 100_000_000
_AGAIN = "download it again, and compare its size or hash"


class Entry(NamedTuple):
    type: str  # GGML's name, such as "Q4_K"
    shape: tuple[int, ...]  # in torch's order
    start: int  # in the file
    nbytes: int


class Header(NamedTuple):
    values: dict[str, Any]
    tensors: dict[str, Entry]


def read_header(path: Path) -> Header:
    """Raise InputError unless every tensor has a known type, and its own bytes inside the file."""
    return _read_header(path, file_identity(path))


@functools.lru_cache(maxsize=4)
def _read_header(path: Path, identity: object) -> Header:
    with path.open("rb") as file:
        try:
            header, size = _Reader(path, file).header(), os.fstat(file.fileno()).st_size
        except (struct.error, ValueError, KeyError, RecursionError) as error:
            raise InputError(f"{path} is truncated or damaged (its header doesn't parse); {_AGAIN}") from error
    end = 0
    for name, entry in sorted(header.tensors.items(), key=lambda item: item[1].start):
        if entry.start < end:
            raise InputError(f"{path} is damaged: {name} overlaps another tensor; {_AGAIN}")
        end = entry.start + entry.nbytes
    if size < end:
        raise InputError(f"{path} is truncated: it has {size:,} of {end:,} bytes; {_AGAIN}")
    return header


class _Reader:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file, self._at, self._items = path, file, file.seek(len(b"GGUF")), 0

    def header(self) -> Header:
        if (version := self._number("I")) not in (2, 3):
            raise InputError(f"{self._path} is not a little-endian GGUF file of version 2 or 3 (it says {version})")
        tensor_count, value_count = self._count(), self._count()
        values = {self._value(_STRING): self._value(self._number("I")) for _ in range(value_count)}
        tensors = dict(self._entry() for _ in range(tensor_count))
        alignment = values.get("general.alignment", 32)
        if len(tensors) < tensor_count or not isinstance(alignment, int) or alignment < 1 or alignment % 8:
            raise ValueError("a name is repeated, or the alignment is no multiple of 8")
        if any(entry.start % 8 for entry in tensors.values()):
            raise ValueError("a tensor is not aligned")
        start = self._at + -self._at % alignment
        return Header(values, {name: entry._replace(start=start + entry.start) for name, entry in tensors.items()})

    def _entry(self) -> tuple[str, Entry]:
        name = self._value(_STRING)
        if (axes := self._number("I")) > _MOST_AXES:
            raise ValueError("too many axes")
        shape, number, start = self._numbers("Q", axes)[::-1], self._number("I"), self._number("Q")
        if number not in GGML_QUANT_SIZES:
            raise InputError(f"{self._path} stores {name} as GGML type number {number}, which sdgraph can't read")
        block, block_bytes = GGML_QUANT_SIZES[kind := GGMLQuantizationType(number)]
        if 0 in shape or (shape or (1,))[-1] % block:
            raise InputError(f"{self._path} is damaged: {name} of shape {shape} can't be {kind.name}; {_AGAIN}")
        return name, Entry(kind.name, shape, start, math.prod(shape) // block * block_bytes)

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._numbers("s", self._number("Q"))[0].decode(errors="replace")
        if kind != _ARRAY:
            return self._number(_SCALARS[kind])
        kind, count = self._number("I"), self._count()
        return (
            list(self._numbers(_SCALARS[kind], count))
            if kind in _SCALARS
            else [self._value(kind) for _ in range(count)]
        )

    def _count(self) -> int:
        self._items += (count := self._number("Q"))
        if self._items > _MOST_ITEMS:
            raise ValueError("too many items")
        return count

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        start, self._at = self._at, self._at + struct.calcsize(layout := f"<{count}{code}")
        if self._at > _LARGEST_HEADER:
            raise ValueError("the header is too long")
        return struct.unpack(layout, self._file.read(self._at - start))

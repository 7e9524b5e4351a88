"""Reads text files in any common encoding."""

from __future__ import annotations

import re
from pathlib import Path

import charset_normalizer

from sdgraph._errors import InputError

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]


def decode(data: bytes) -> str:
    # A prompt is too short for statistical detection, which misreads even UTF-8. With these settings, the first
    # encoding in _ENCODINGS that can decode the data wins.
    matches = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=1, threshold=10, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    return str(matches.best())


def read_lines(path: Path, most_megabytes: int, kind: str) -> list[str]:
    """Return the lines without their ends. It reads once, so pipes work."""
    try:
        with path.open("rb") as file:
            data = file.read((most_megabytes << 20) + 1)
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror or error}") from error
    if len(data) > most_megabytes << 20:
        raise InputError(f"{path} is larger than the limit of {most_megabytes} MB for a {kind}; is it the checkpoint?")
    text = decode(data)
    if "\0" in text:
        raise InputError(f"{path} is not a text file, or is UTF-16 without a byte-order mark; save it as UTF-8")
    return re.split(r"\r\n?|\n", text.replace("\ufeff", ""))

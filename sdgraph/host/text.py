"""Reads text files as people save them."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterator
from pathlib import Path

from sdgraph._errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if head.count(0) * 4 > len(head):  # UTF-16 without a mark: Latin text is half zeros
        return "utf-16-le" if head[1::2].count(0) > head[0::2].count(0) else "utf-16-be"
    return None


def read_lines(path: Path, longest: int) -> Iterator[str]:
    """Yield lines without their ends: UTF-8, -16 or -32, or else Windows-1252. It reads once, so pipes work."""
    number = 0
    try:
        with path.open("rb") as file:
            wide = _wide_encoding(file.peek(512)[:512])
            text = io.TextIOWrapper(file, wide or "utf-8", errors="strict" if wide else "surrogateescape")
            while line := text.readline(longest + 2):
                number += 1
                line = (line if wide else mend_encoding(line)).rstrip("\n").lstrip("\ufeff")
                if len(line) > longest:
                    raise InputError(f"{path}, line {number}: longer than the limit of {longest:,} characters")
                if "\0" in line:
                    raise UnicodeError
                yield line
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror or error}") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not a text file (line {number or 1}); save it as UTF-8") from error


def mend_encoding(text: str) -> str:
    """Read text that held bytes which are not UTF-8 again, as Windows-1252."""
    try:
        text.encode()
    except UnicodeEncodeError:
        try:
            return text.encode(errors="surrogateescape").decode("cp1252", errors="replace")
        except UnicodeEncodeError:  # half of a UTF-16 pair, as JSON allows
            return text.encode(errors="replace").decode()
    return text

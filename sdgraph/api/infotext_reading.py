"""Reads a picture's `parameters` text, ours or A1111's."""

from __future__ import annotations

import contextlib
import json
import re
import struct
from typing import NamedTuple

from PIL import ExifTags, Image
from PIL.PngImagePlugin import iTXt

UNREAD = "Unreadable text"  # the key under which `pairs` returns whatever is not a pair
_KEY = re.compile(r'\s*([^:,"]+):\s*')
_NEGATIVE = "\nNegative prompt:"


class Parameters(NamedTuple):
    prompt: str
    negative_prompt: str
    fields: dict[str, str]


def text_of(picture: Image.Image) -> str:
    """Return the picture's parameters text, or "" if it has none."""
    return texts_of(picture).get("parameters", "")


def texts_of(picture: Image.Image) -> dict[str, str]:
    """Return a picture's texts by lower-case names: its PNG text chunks, its comment, and those in its EXIF.

    "parameters" is the chunk of that name, or the EXIF comment, or any other of the texts that has a line of settings.
    """
    texts = {str(name).lower(): _chunk_text(value) for name, value in picture.info.items() if isinstance(value, str)}
    if isinstance(comment := picture.info.get("comment"), bytes):  # JPEG's own comment, or GIF's
        texts["comment"] = comment.decode(errors="replace").rstrip("\0")
    with contextlib.suppress(SyntaxError, ValueError, OSError, struct.error):
        exif = Image.Exif()  # not `getexif`, which would decode a PNG's pixels
        exif.load(picture.info.get("exif", b""))
        for tag, value in {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}.items():
            if tag == ExifTags.Base.UserComment and isinstance(value, (str, bytes)):
                texts.setdefault("parameters", _user_comment(value))
            elif isinstance(value, str):
                texts.setdefault(ExifTags.TAGS.get(tag, str(tag)).lower(), _chunk_text(value))
    if not parse(texts.get("parameters", "")).fields:
        texts["parameters"] = next((text for text in texts.values() if parse(text).fields), texts.get("parameters", ""))
    return texts


def _chunk_text(text: str) -> str:
    """Pillow reads a tEXt chunk as Latin-1, as the standard says. But some programs put UTF-8 in it."""
    if not isinstance(text, iTXt) and "sdgraph format: " not in text:
        with contextlib.suppress(UnicodeError):
            text = text.encode("latin-1").decode()
    return text.rstrip("\0")


def _user_comment(comment: str | bytes) -> str:
    """The comment begins with 8 bytes that name its encoding, though some programs leave them out."""
    data = comment.encode("latin-1", errors="replace") if isinstance(comment, str) else comment
    if not data.startswith(b"UNICODE\0"):
        return data.removeprefix(b"ASCII").strip(b"\0").decode(errors="replace")
    # A1111 writes big-endian UTF-16, and Civitai little-endian, whatever the EXIF block's own byte order is.
    readings = [data[8:].decode(encoding, errors="ignore") for encoding in ("utf-16-be", "utf-16-le", "utf-8")]
    text = max(readings, key=lambda text: ("Steps: " in text, sum(map(str.isascii, text)) - 2 * text.count("\0")))
    return text.removeprefix("\ufeff").rstrip("\0")


def parse(text: str) -> Parameters:
    """The fields are on the last line that begins with the step count; extensions may add lines after it."""
    prompts, steps, rest = f"\n{text}".rpartition("\nSteps: ")
    if not steps:
        return Parameters(text, "", {})
    prompt, _, negative = prompts.rpartition(_NEGATIVE) if _NEGATIVE in prompts else (prompts, "", "")
    return Parameters(prompt[1:], negative.removeprefix(" "), pairs("Steps: " + rest.partition("\n")[0].strip()))


def pairs(line: str) -> dict[str, str]:
    """Parse `key: value, key: value`. A value may be a JSON string, or a JSON list or object as Civitai writes them."""
    found, position = dict[str, str](), 0
    while position < len(line):
        key = _KEY.match(line, position)
        value, position = _value_at(line, key.end() if key else position)
        if key:
            found[key[1]] = value
        elif value.strip():
            found[UNREAD] = f"{found[UNREAD]},{value}" if UNREAD in found else value.strip()
    return found


def _value_at(line: str, start: int) -> tuple[str, int]:
    """Return the value that begins at `start`, and the position after the comma that ends it."""
    if line.startswith(('"', "[", "{"), start):
        with contextlib.suppress(ValueError, RecursionError):
            value, end = json.JSONDecoder(strict=False).raw_decode(line, start)
            if line[end : end + 1] in ("", ","):
                return value if isinstance(value, str) else line[start:end], end + 1
    end = comma if (comma := line.find(",", start)) >= 0 else len(line)
    return line[start:end], end + 1

"""Reads a picture's `parameters` text, ours or A1111's."""

from __future__ import annotations

import contextlib
import json
import re
from typing import NamedTuple

from PIL import ExifTags, Image

_PAIR = re.compile(r'\s*([^:,"]+):\s*("(?:\\.|[^\\"])*"|[^,]*)(?:,|$)')
_NEGATIVE = "\nNegative prompt:"


class Parameters(NamedTuple):
    prompt: str
    negative_prompt: str
    fields: dict[str, str]


def text_of(picture: Image.Image) -> str:
    """Return the parameters text from a PNG's text chunk or a JPEG's or WebP's EXIF comment, or "" if it has none."""
    if isinstance(text := picture.info.get("parameters"), str):
        return text
    comment = None
    with contextlib.suppress(SyntaxError, ValueError, OSError):
        exif = Image.Exif()  # not `getexif`, which would decode a PNG's pixels
        exif.load(picture.info.get("exif", b""))
        comment = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.UserComment)
    if not isinstance(comment, bytes):
        return ""
    return comment[8:].decode("utf-16-be" if comment.startswith(b"UNICODE") else "utf-8", errors="replace")


def parse(text: str) -> Parameters:
    """The fields are on the last line that begins with the step count; extensions may add lines after it."""
    prompts, steps, rest = f"\n{text}".rpartition("\nSteps: ")
    if not steps:
        return Parameters(text, "", {})
    prompt, _, negative = prompts.rpartition(_NEGATIVE) if _NEGATIVE in prompts else (prompts, "", "")
    return Parameters(prompt[1:], negative.removeprefix(" "), pairs("Steps: " + rest.partition("\n")[0].strip()))


def pairs(line: str) -> dict[str, str]:
    """Parse `key: value, key: value`. A value may be a quoted JSON string."""
    found, position = {}, 0
    while match := _PAIR.match(line, position):
        found[match[1]], position = match[2], match.end()
        if match[2].startswith('"'):
            with contextlib.suppress(ValueError):
                found[match[1]] = json.loads(match[2])
    return found

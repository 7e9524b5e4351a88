"""Encodes a result as PNG, JPEG, WebP or MP4, with its parameters text and the tag that `--resume` looks for."""

from __future__ import annotations

import io
import os
from pathlib import Path

from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo

from sdgraph.api.input_pictures import open_picture
from sdgraph.api.notes import notes_of
from sdgraph.api.video import TAG_KEY, metadata_of, with_metadata

SUFFIXES = {"png": "png", "jpeg": "jpg", "webp": "webp", "mp4": "mp4"}  # by format
_TAG_KEY = "sdgraph"
_LONGEST_COMMENT = 30_000  # a JPEG's EXIF block holds 64 kB
_LONGEST_STEM = 200  # bytes; a file's name holds 255


def short_stem(path: Path) -> str:
    """Return an input's name without its suffix, cut so that a result's name has room for a number too."""
    stem = path.stem
    while len(os.fsencode(stem)) > _LONGEST_STEM:
        stem = stem[:-1]
    return stem


def natural_format(picture: Image.Image) -> str:
    return "mp4" if notes_of(picture).video else "png"


def encode(picture: Image.Image, file_format: str = "png", quality: int = 100, tag: str = "") -> bytes:
    text, data = picture.info["parameters"], io.BytesIO()
    if file_format == "mp4":
        return with_metadata(notes_of(picture).video or b"", text, tag)
    if file_format == "png":
        chunks = PngInfo()
        if text:
            chunks.add_text("parameters", text)
        if tag:
            chunks.add_text(_TAG_KEY, tag)
        picture.save(data, "PNG", pnginfo=chunks)
    else:
        exif = Image.Exif()
        if tag:
            exif[ExifTags.Base.Software] = f"{_TAG_KEY} {tag}"
        comment = text.encode("utf-16-be")[-2 * _LONGEST_COMMENT :]
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment] = b"UNICODE\0" + comment
        if file_format == "jpeg" and picture.has_transparency_data:
            picture = open_picture(picture)
        picture.save(data, file_format, quality=quality, exif=exif)
    return data.getvalue()


def tag_in(path: Path) -> str:
    if path.suffix == ".mp4":
        return metadata_of(path).get(TAG_KEY, "")
    with Image.open(path) as picture:
        if picture.format == "PNG":
            return picture.info.get(_TAG_KEY, "")
        return str(picture.getexif().get(ExifTags.Base.Software, "")).removeprefix(_TAG_KEY)

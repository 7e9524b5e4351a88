"""Encodes a picture as PNG, JPEG or WebP, with its parameters text and the tag that `--resume` looks for."""

from __future__ import annotations

import io

from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo

SUFFIXES = {"png": "png", "jpeg": "jpg", "webp": "webp"}  # by format
_TAG_KEY = "sdgraph"
_LONGEST_COMMENT = 30_000  # a JPEG's EXIF block holds 64 kB


def encode(picture: Image.Image, file_format: str = "png", quality: int = 100, tag: str = "") -> bytes:
    text, data = picture.info["parameters"], io.BytesIO()
    if file_format == "png":
        chunks = PngInfo()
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
        picture.save(data, file_format, quality=quality, exif=exif)
    return data.getvalue()


def tag_of(picture: Image.Image) -> str:
    if picture.format == "PNG":
        return picture.info.get(_TAG_KEY, "")
    return str(picture.getexif().get(ExifTags.Base.Software, "")).removeprefix(_TAG_KEY)

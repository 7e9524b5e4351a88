"""Pictures that clients send, within one limit."""

from __future__ import annotations

import base64
import contextlib
import io

from PIL import Image

from sdgraph.api.request import LARGEST_SIDE

from .errors import Refusal

MOST_PIXELS = 2 * LARGEST_SIDE**2
_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF")


def opened(data: str | bytes, field: str) -> Image.Image:
    """Its header alone. Text is base64: A1111 also fetches URLs, which would let a client send this server anywhere."""
    if isinstance(data, str):
        try:
            data = base64.b64decode("".join(data.rpartition(";base64,")[2].split()), validate=True)
        except ValueError:
            raise Refusal(f"{field} must be a picture in base64", field) from None
    with contextlib.suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        picture = Image.open(io.BytesIO(data), formats=_FORMATS)
        if picture.width * picture.height <= MOST_PIXELS:
            return picture
    raise _unreadable(field)


def decoded(data: str | bytes, field: str) -> Image.Image:
    picture = opened(data, field)
    try:
        picture.load()
    except (OSError, ValueError, SyntaxError):
        raise _unreadable(field) from None
    return picture


def alpha_of(picture: Image.Image) -> Image.Image | None:
    """None if it is opaque all over."""
    alpha = picture.convert("RGBA").getchannel("A") if picture.has_transparency_data else None
    return alpha if alpha and alpha.getextrema() != (255, 255) else None


def _unreadable(field: str) -> Refusal:
    return Refusal(f"{field} must be a whole PNG, JPEG or WebP picture of at most {MOST_PIXELS:,} pixels", field)

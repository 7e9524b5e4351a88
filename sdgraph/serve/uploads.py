"""Opens the pictures that clients upload, and limits their size."""

from __future__ import annotations

import base64
import contextlib
import io

from PIL import Image

from sdgraph.api.request import LARGEST_SIDE

from .errors import RequestError

MAX_PIXELS = 2 * LARGEST_SIDE**2
_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF")


def open_upload(data: str | bytes, field: str) -> Image.Image:
    """Open a picture from bytes or base64 text, without decoding its pixels.

    Unlike A1111 we don't fetch URLs, since a client could then make this server call any address.
    """
    if isinstance(data, str):
        try:
            data = base64.b64decode("".join(data.rpartition(";base64,")[2].split()), validate=True)
        except ValueError:
            raise RequestError(f"{field} must be a picture in base64", field) from None
    with contextlib.suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        picture = Image.open(io.BytesIO(data), formats=_FORMATS)
        if picture.width * picture.height <= MAX_PIXELS:
            return picture
    raise _unreadable(field)


def decode_upload(data: str | bytes, field: str) -> Image.Image:
    picture = open_upload(data, field)
    try:
        picture.load()
    except (OSError, ValueError, SyntaxError):
        raise _unreadable(field) from None
    return picture


def alpha_of(picture: Image.Image) -> Image.Image | None:
    """Return the alpha channel, or None if the picture is fully opaque."""
    alpha = picture.convert("RGBA").getchannel("A") if picture.has_transparency_data else None
    return alpha if alpha and alpha.getextrema() != (255, 255) else None


def _unreadable(field: str) -> RequestError:
    return RequestError(f"{field} must be a complete PNG, JPEG or WebP picture of at most {MAX_PIXELS:,} pixels", field)

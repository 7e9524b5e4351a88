"""Opens input pictures, which may be rotated, transparent, 16-bit, CMYK, or of any size."""

from __future__ import annotations

import contextlib
import io
import math
import os
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageOps

from sdgraph._errors import InputError
from sdgraph.host.paths import user_path

from .infotext_reading import text_of, texts_of
from .options import ModelInfo
from .video import TEXT_KEY, is_mp4, metadata_of

# Pillow decodes some other formats, such as EPS, by starting another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
_ROUNDING = 64  # as in the original script
_LANCZOS = Image.Resampling.LANCZOS


def open_picture(source: Any, background: str = "white") -> Image.Image:
    """Return a path, a file object or a PIL image as upright RGB, with transparency over `background`."""
    picture = open_upright(source)
    if picture.mode == "RGB":
        return picture
    return Image.alpha_composite(Image.new("RGBA", picture.size, background), picture).convert("RGB")


def open_upright(source: Any) -> Image.Image:
    """Return a path, a file object or a PIL image as upright RGB, or as RGBA if it has transparency."""
    with _opened(source) as picture:
        picture.load()
        with contextlib.suppress(SyntaxError, ValueError, struct.error):  # the pixels don't depend on the EXIF
            picture = ImageOps.exif_transpose(picture)
        picture = _eight_bit(picture)
        return picture.convert("RGBA" if picture.has_transparency_data else "RGB")


def texts_in(path: Path) -> dict[str, str]:
    """Return the texts that are stored in a picture or a video, by lower-case names such as "parameters"."""
    if is_mp4(path):
        return {name.replace(TEXT_KEY, "parameters"): text for name, text in metadata_of(path).items()}
    with _opened(path) as picture:
        if picture.format == "PNG" and not text_of(picture):
            picture.load()  # some programs write their text after the pixels
        return texts_of(picture)


@contextlib.contextmanager
def _opened(source: Any) -> Iterator[Image.Image]:
    is_path = isinstance(source, (str, os.PathLike))
    path = user_path(source) if is_path else source
    try:
        with warnings.catch_warnings(), contextlib.ExitStack() as stack:
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            Image.init()
            formats = [known for known in _FORMATS if known in Image.OPEN]
            yield source if isinstance(source, Image.Image) else stack.enter_context(Image.open(path, formats=formats))
    except (OSError, ValueError, TypeError, SyntaxError, AttributeError, Image.DecompressionBombError) as error:
        name, reason = source if is_path else "the input picture", getattr(error, "strerror", None) or error
        raise InputError(f"can't read {name} as a picture ({reason}); pass a PNG, JPEG, WebP or TIFF file") from error


def open_hint(source: Any) -> Image.Image:
    """Open a ControlNet hint. Transparent pixels become black, which a ControlNet reads as "nothing here"."""
    return open_picture(source, background="black")


def open_mask(source: Any) -> Image.Image:
    """White is repainted; black and transparent are kept."""
    return open_picture(source, background="black").convert("L")


def _eight_bit(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I") or picture.mode == "F":  # Pillow would clip these rather than scale them
        values = np.nan_to_num(np.asarray(picture, dtype=np.float64))
        sixteen_bit = picture.mode.startswith("I;16") or values.max() > 255
        white = 65535 if sixteen_bit else 1 if picture.mode == "F" and values.max() <= 1 else 255
        return Image.fromarray((values * 255 / white).round().clip(0, 255).astype(np.uint8))
    if picture.mode in ("CMYK", "RGB") and (profile := picture.info.get("icc_profile")):
        with contextlib.suppress(ImageCms.PyCMSError, OSError):
            target = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(picture, io.BytesIO(profile), target, outputMode="RGB") or picture
    return picture


def resize_by_mode(picture: Image.Image, size: tuple[int, int], mode: int) -> Image.Image:
    """Resize by A1111's `resize_mode`: 0 stretches, 1 crops, and 2 pads by repeating the edge pixels."""
    if mode != 2:
        return ImageOps.fit(picture, size, _LANCZOS) if mode else picture.resize(size, _LANCZOS)
    scale = min(size[0] / picture.width, size[1] / picture.height)
    inner = np.asarray(
        picture.resize((max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)), _LANCZOS)
    )
    gaps = (size[1] - inner.shape[0], size[0] - inner.shape[1], 0)[: inner.ndim]
    return Image.fromarray(np.pad(inner, [(gap // 2, gap - gap // 2) for gap in gaps], "edge"))


def working_size(size: tuple[int, int], width: int | None, height: int | None, info: ModelInfo) -> tuple[int, int]:
    """Return the width and height at which to sample from an input picture of `size`.

    A side that wasn't requested keeps the picture's proportions, rounded down to a multiple of 64. If neither was, the
    picture keeps its size, up to twice the model's default size. A video gets the area of the model's default size.
    """
    if width or height:
        factor = width / size[0] if width else (height or 0) / size[1]
    elif info.defaults.frames:
        factor = math.sqrt(math.prod(info.defaults.shape) / math.prod(size))
    else:
        factor = min(1.0, 2 * info.defaults.size / math.sqrt(size[0] * size[1]), 4096 / max(size))
    fitted = [max(round(side * factor) // _ROUNDING, 1) * _ROUNDING for side in size]
    return width or fitted[0], height or fitted[1]

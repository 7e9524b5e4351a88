"""img2img's input picture and mask, prepared as A1111's fields ask."""

from __future__ import annotations

import base64
import contextlib
import io
from dataclasses import dataclass

from PIL import Image, ImageChops, ImageFilter, ImageOps

from sdgraph._errors import InputError
from sdgraph.api.input_pictures import open_mask, open_picture
from sdgraph.api.request import LARGEST_SIDE

from .a1111_fields import Img2Img
from .errors import Refusal, unsupported

_MOST_PIXELS = 2 * LARGEST_SIDE**2
_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF")
_SMOOTH = Image.Resampling.LANCZOS

Box = tuple[int, int, int, int]


@dataclass(frozen=True)
class Canvas:
    """`picture` and `mask` are what the model gets. With `whole`, they show only the part `box` of it."""

    picture: Image.Image
    mask: Image.Image | None = None
    whole: Image.Image | None = None
    whole_mask: Image.Image | None = None
    box: Box = (0, 0, 0, 0)

    def finish(self, result: Image.Image) -> Image.Image:
        if self.whole is None or self.whole_mask is None:
            return result
        merged, mask = self.whole.copy(), self.whole_mask.crop(self.box)
        merged.paste(result.resize(mask.size, _SMOOTH), self.box, mask)
        merged.info = dict(result.info)
        return merged


def prepare(body: Img2Img, size: tuple[int, int], largest_side: int) -> Canvas:
    if body.resize_mode not in (0, 1):
        raise unsupported("resize_mode", "choose 0 (stretch) or 1 (crop)")

    def fitted(picture: Image.Image) -> Image.Image:
        return ImageOps.fit(picture, size, _SMOOTH) if body.resize_mode else picture.resize(size, _SMOOTH)

    picture = _decode(body.init_images[0], "init_images")
    if not body.mask:
        return Canvas(fitted(picture))
    if body.inpainting_fill not in (0, 1):
        raise unsupported("inpainting_fill", "choose 0 (fill) or 1 (original)")
    mask = _decode(body.mask, "mask").resize(picture.size)
    mask = ImageOps.invert(mask) if body.inpainting_mask_invert else mask
    mask = mask.filter(ImageFilter.GaussianBlur(body.mask_blur)) if body.mask_blur else mask
    if not (body.inpaint_full_res and (marked := mask.getbbox())):
        return Canvas(_under_mask(fitted(picture), fitted(mask), body), fitted(mask))
    if max(picture.size) > largest_side:
        raise Refusal(f"inpaint_full_res returns the input's size, and the limit is {largest_side}", "inpaint_full_res")
    box = _frame(marked, body.inpaint_full_res_padding, size, picture.size)
    part, part_mask = (image.crop(box).resize(size, _SMOOTH) for image in (picture, mask))
    return Canvas(_under_mask(part, part_mask, body), part_mask, picture, mask, box)


def _decode(text: str, field: str) -> Image.Image:
    """Only base64 is read. A1111 also fetches URLs, which would let a client send this server anywhere."""
    try:
        data = base64.b64decode("".join(text.rpartition(";base64,")[2].split()), validate=True)
    except ValueError:
        raise Refusal(f"{field} must be a picture in base64", field) from None
    with contextlib.suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError, InputError):
        picture = Image.open(io.BytesIO(data), formats=_FORMATS)
        if picture.width * picture.height <= _MOST_PIXELS:  # known from the header, before any memory is spent
            return open_mask(picture) if field == "mask" else open_picture(picture)
    raise Refusal(f"{field} must be a whole PNG, JPEG or WebP picture of at most {_MOST_PIXELS:,} pixels", field)


def _frame(marked: Box, padding: int, shape: tuple[int, int], bounds: tuple[int, int]) -> Box:
    """The padded box around the mask, widened to the working size's proportions as far as the picture allows."""
    sides = [min(marked[axis + 2] - marked[axis] + 2 * padding, bounds[axis]) for axis in (0, 1)]
    zoom = max(sides[0] / shape[0], sides[1] / shape[1])
    width, height = (min(max(round(zoom * shape[axis]), sides[axis]), bounds[axis]) for axis in (0, 1))
    left = min(max((marked[0] + marked[2] - width) // 2, 0), bounds[0] - width)
    top = min(max((marked[1] + marked[3] - height) // 2, 0), bounds[1] - height)
    return left, top, left + width, top + height


def _under_mask(picture: Image.Image, mask: Image.Image, body: Img2Img) -> Image.Image:
    """With "fill", the surrounding colours spread over what is repainted, the nearer ones last."""
    if body.inpainting_fill == 1:
        return picture
    kept = picture.copy()
    kept.putalpha(ImageChops.invert(mask))
    filled = Image.new("RGBA", picture.size, "grey")
    for radius in (max(picture.size) / divisor for divisor in (2, 2, 8, 8, 32, 32, 128)):
        filled.alpha_composite(kept.convert("RGBa").filter(ImageFilter.GaussianBlur(radius)).convert("RGBA"))
    return Image.alpha_composite(filled, kept).convert("RGB")

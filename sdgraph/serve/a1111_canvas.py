"""img2img's input picture and mask, prepared as A1111's fields ask."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageChops, ImageCms, ImageFilter, ImageOps

from sdgraph.api.input_pictures import open_mask, open_picture

from .a1111_fields import Img2Img
from .errors import Refusal, unsupported
from .uploads import alpha_of, decoded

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
    corrects_colours: bool = False

    def finish(self, made: Image.Image) -> Image.Image:
        result = made
        if self.corrects_colours:
            result = _with_colours_of(self.picture, made)
            result = Image.composite(result, made, self.mask) if self.mask else result
        if self.whole is not None and self.whole_mask is not None:
            part, mask, result = result, self.whole_mask.crop(self.box), self.whole.copy()
            result.paste(part.resize(mask.size, _SMOOTH), self.box, mask)
        result.info = dict(made.info)
        return result

    def framed(self, hint: Image.Image) -> Image.Image:
        """The part of a hint for the whole picture that the model sees."""
        return hint if self.whole is None else hint.resize(self.whole.size, _SMOOTH).crop(self.box)


def fitted(picture: Image.Image, size: tuple[int, int], mode: int) -> Image.Image:
    """0 stretches, 1 crops, and 2 draws the edges out to fill the rest."""
    if mode != 2:
        return ImageOps.fit(picture, size, _SMOOTH) if mode else picture.resize(size, _SMOOTH)
    zoom = min(size[0] / picture.width, size[1] / picture.height)
    inner = np.asarray(
        picture.resize((max(round(picture.width * zoom), 1), max(round(picture.height * zoom), 1)), _SMOOTH)
    )
    gaps = (size[1] - inner.shape[0], size[0] - inner.shape[1], 0)[: inner.ndim]
    return Image.fromarray(np.pad(inner, [(gap // 2, gap - gap // 2) for gap in gaps], "edge"))


def prepare(body: Img2Img, size: tuple[int, int], largest_side: int) -> Canvas:
    if body.resize_mode not in (0, 1, 2):
        raise unsupported("resize_mode", body.resize_mode, "0 (stretch), 1 (crop) or 2 (fill)")
    picture = open_picture(decoded(body.init_images[0], "init_images"))
    if not body.mask:
        return Canvas(fitted(picture, size, body.resize_mode))
    if body.inpainting_fill not in (0, 1):
        raise unsupported("inpainting_fill", body.inpainting_fill, "0 (fill) or 1 (original)")
    mask = _mask(decoded(body.mask, "mask"), body).resize(picture.size)
    mask = ImageOps.invert(mask) if body.inpainting_mask_invert else mask
    blur = [side if body.mask_blur is None else body.mask_blur for side in (body.mask_blur_x, body.mask_blur_y)]
    mask = mask.filter(ImageFilter.GaussianBlur(blur)) if any(blur) else mask
    if not (body.inpaint_full_res and (marked := mask.getbbox())):
        picture, mask = (fitted(image, size, body.resize_mode) for image in (picture, mask))
        return Canvas(_under_mask(picture, mask, body), mask)
    if max(picture.size) > largest_side:
        raise Refusal(f"inpaint_full_res returns the input's size, and the limit is {largest_side}", "inpaint_full_res")
    box = _frame(marked, body.inpaint_full_res_padding, size, picture.size)
    part, part_mask = (image.crop(box).resize(size, _SMOOTH) for image in (picture, mask))
    return Canvas(_under_mask(part, part_mask, body), part_mask, picture, mask, box)


def _mask(picture: Image.Image, body: Img2Img) -> Image.Image:
    """On a layer with any transparency, the brush's colour doesn't matter."""
    if (alpha := alpha_of(picture)) is None:
        return open_mask(picture)
    return alpha.point(lambda level: 255 * (level > 128)) if body.mask_round else alpha


def _with_colours_of(model: Image.Image, picture: Image.Image) -> Image.Image:
    """Match the histograms of the two colour axes, and keep the lightness."""
    rgb, lab = ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB")
    to_lab, to_rgb = ImageCms.buildTransform(rgb, lab, "RGB", "LAB"), ImageCms.buildTransform(lab, rgb, "LAB", "RGB")
    (lightness, *axes), (_, *wanted_axes) = (to_lab.point(image).split() for image in (picture, model))
    for number, pair in enumerate(zip(axes, wanted_axes, strict=True)):
        own, wanted = (np.cumsum(axis.histogram()) / (axis.width * axis.height) for axis in pair)
        axes[number] = pair[0].point(np.searchsorted(wanted, own).clip(0, 255).tolist())
    return to_rgb.point(Image.merge("LAB", [lightness, *axes]))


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

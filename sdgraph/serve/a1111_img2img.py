"""img2img's input picture and mask, prepared as A1111's fields ask."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageChops, ImageCms, ImageFilter, ImageOps

from sdgraph.api.input_pictures import open_mask, open_picture, resize_by_mode

from .a1111_fields import Img2Img
from .errors import RequestError, unsupported
from .uploads import alpha_of, decode_upload

_LANCZOS = Image.Resampling.LANCZOS

Box = tuple[int, int, int, int]


@dataclass(frozen=True)
class Img2ImgInput:
    """The `picture` and `mask` that the model gets.

    With `inpaint_full_res`, the model gets only the part `crop` of the `original` picture and its mask.
    """

    picture: Image.Image
    mask: Image.Image | None = None
    original: Image.Image | None = None
    original_mask: Image.Image | None = None
    crop: Box = (0, 0, 0, 0)
    corrects_colours: bool = False

    def postprocess(self, generated: Image.Image) -> Image.Image:
        """Correct a generated picture's colours, and paste it into the original, if the request asked for these."""
        result = generated
        if self.corrects_colours:
            result = _match_colours(self.picture, generated)
            result = Image.composite(result, generated, self.mask) if self.mask else result
        if self.original is not None and self.original_mask is not None:
            part, mask, result = result, self.original_mask.crop(self.crop), self.original.copy()
            result.paste(part.resize(mask.size, _LANCZOS), self.crop, mask)
        result.info = dict(generated.info)
        return result

    def crop_hint(self, hint: Image.Image) -> Image.Image:
        """Crop a ControlNet hint for the original picture to the part that the model gets."""
        return hint if self.original is None else hint.resize(self.original.size, _LANCZOS).crop(self.crop)


def prepare_input(body: Img2Img, size: tuple[int, int], largest_side: int) -> Img2ImgInput:
    if body.resize_mode not in (0, 1, 2):
        raise unsupported("resize_mode", body.resize_mode, "0 (stretch), 1 (crop) or 2 (fill)")
    picture = open_picture(decode_upload(body.init_images[0], "init_images"))
    if not body.mask:
        return Img2ImgInput(resize_by_mode(picture, size, body.resize_mode))
    if body.inpainting_fill not in (0, 1):
        raise unsupported("inpainting_fill", body.inpainting_fill, "0 (fill) or 1 (original)")
    mask = _mask(decode_upload(body.mask, "mask"), body).resize(picture.size)
    mask = ImageOps.invert(mask) if body.inpainting_mask_invert else mask
    blur = [side if body.mask_blur is None else body.mask_blur for side in (body.mask_blur_x, body.mask_blur_y)]
    mask = mask.filter(ImageFilter.GaussianBlur(blur)) if any(blur) else mask
    if not (body.inpaint_full_res and (masked_box := mask.getbbox())):
        picture, mask = (resize_by_mode(image, size, body.resize_mode) for image in (picture, mask))
        return Img2ImgInput(_fill_masked(picture, mask, body), mask)
    if max(picture.size) > largest_side:
        raise RequestError(
            f"inpaint_full_res returns the input's size, and the limit is {largest_side}", "inpaint_full_res"
        )
    box = _crop_region(masked_box, body.inpaint_full_res_padding, size, picture.size)
    part, part_mask = (image.crop(box).resize(size, _LANCZOS) for image in (picture, mask))
    return Img2ImgInput(_fill_masked(part, part_mask, body), part_mask, picture, mask, box)


def _mask(picture: Image.Image, body: Img2Img) -> Image.Image:
    """Return the mask's alpha channel if it has any transparency, and else its brightness."""
    if (alpha := alpha_of(picture)) is None:
        return open_mask(picture)
    return alpha.point(lambda level: 255 * (level > 128)) if body.mask_round else alpha


def _match_colours(reference: Image.Image, picture: Image.Image) -> Image.Image:
    """Match the histograms of the picture's two Lab colour axes to the reference's. Keep its lightness."""
    rgb, lab = ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB")
    to_lab, to_rgb = ImageCms.buildTransform(rgb, lab, "RGB", "LAB"), ImageCms.buildTransform(lab, rgb, "LAB", "RGB")
    (lightness, *axes), (_, *wanted_axes) = (to_lab.point(image).split() for image in (picture, reference))
    for number, pair in enumerate(zip(axes, wanted_axes, strict=True)):
        own, wanted = (np.cumsum(axis.histogram()) / (axis.width * axis.height) for axis in pair)
        axes[number] = pair[0].point(np.searchsorted(wanted, own).clip(0, 255).tolist())
    return to_rgb.point(Image.merge("LAB", [lightness, *axes]))


def _crop_region(masked_box: Box, padding: int, shape: tuple[int, int], bounds: tuple[int, int]) -> Box:
    """Return the padded box around the mask, widened to the proportions of `shape` as far as `bounds` allows."""
    sides = [min(masked_box[axis + 2] - masked_box[axis] + 2 * padding, bounds[axis]) for axis in (0, 1)]
    scale = max(sides[0] / shape[0], sides[1] / shape[1])
    width, height = (min(max(round(scale * shape[axis]), sides[axis]), bounds[axis]) for axis in (0, 1))
    left = min(max((masked_box[0] + masked_box[2] - width) // 2, 0), bounds[0] - width)
    top = min(max((masked_box[1] + masked_box[3] - height) // 2, 0), bounds[1] - height)
    return left, top, left + width, top + height


def _fill_masked(picture: Image.Image, mask: Image.Image, body: Img2Img) -> Image.Image:
    """For `inpainting_fill` 0, fill the masked area with blurs of its surroundings, from the widest blur down."""
    if body.inpainting_fill == 1:
        return picture
    kept = picture.copy()
    kept.putalpha(ImageChops.invert(mask))
    filled = Image.new("RGBA", picture.size, "grey")
    for radius in (max(picture.size) / divisor for divisor in (2, 2, 8, 8, 32, 32, 128)):
        filled.alpha_composite(kept.convert("RGBa").filter(ImageFilter.GaussianBlur(radius)).convert("RGBA"))
    return Image.alpha_composite(filled, kept).convert("RGB")

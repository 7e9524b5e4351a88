"""Converts between pictures and tensors. No picture is made from NaN or infinity."""

from __future__ import annotations

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sdgraph.api.request import Settings


class NotFiniteError(ArithmeticError):
    """The stage that ran last gave NaN or infinity."""


def require_finite(tensor: Tensor) -> Tensor:
    if not bool(tensor.isfinite().all()):
        raise NotFiniteError
    return tensor


def to_tensor(picture: Image.Image, size: tuple[int, int]) -> Tensor:
    """Return the resized picture as a batch of one, with values from 0 to 1."""
    levels = np.array(picture.resize(size, Image.Resampling.LANCZOS))
    return torch.from_numpy(np.atleast_3d(levels)).permute(2, 0, 1)[None] / 255


def to_picture(decoded: Tensor) -> Image.Image:
    # Values are truncated and not rounded, as in the original Stable Diffusion scripts.
    levels = (255 * ((require_finite(decoded) + 1) / 2).clamp(0, 1)).to(torch.uint8)
    return Image.fromarray(levels.permute(1, 2, 0).contiguous().numpy())


def input_pixels(settings: Settings) -> tuple[Tensor, Tensor]:
    """Return the input picture in [-1, 1] (grey by default), and a mask that is 1 where to repaint (default: all)."""
    width, height = settings.size
    pixels, mask = torch.zeros(1, 1, 1, 1).expand(1, 3, height, width), torch.ones(1, 1, height, width)
    if settings.init_image is not None:
        pixels = to_tensor(settings.init_image, settings.size) * 2 - 1
    if settings.mask is not None:
        mask = torch.from_numpy(np.array(settings.mask.resize(settings.size)) >= 128).float()[None, None]
    return pixels, mask


def with_kept_pixels(picture: Image.Image, settings: Settings) -> Image.Image:
    """Paste back the input pixels that the mask keeps, since a trip through the VAE blurs them."""
    if settings.init_image is None or settings.mask is None:
        return picture
    original = settings.init_image.resize(settings.size, Image.Resampling.LANCZOS)
    return Image.composite(picture, original, settings.mask.resize(settings.size))

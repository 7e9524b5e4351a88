"""Between pictures and tensors."""

from __future__ import annotations

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sdgraph.api.request import Settings

from .finite import require_finite


def to_tensor(
    picture: Image.Image, size: tuple[int, int], resampling: Image.Resampling = Image.Resampling.LANCZOS
) -> Tensor:
    """A batch of one, from 0 to 1."""
    return torch.from_numpy(np.atleast_3d(np.array(picture.resize(size, resampling)))).permute(2, 0, 1)[None] / 255


def to_picture(decoded: Tensor) -> Image.Image:
    levels = (255 * ((require_finite(decoded) + 1) / 2).clamp(0, 1)).to(torch.uint8)  # truncated, as the original does
    return Image.fromarray(levels.permute(1, 2, 0).contiguous().numpy())


def input_pixels(settings: Settings) -> tuple[Tensor, Tensor]:
    """The input picture in [-1, 1], and 1 where it is repainted. Without them: grey, and everywhere."""
    width, height = settings.size
    pixels, mask = torch.zeros(1, 1, 1, 1).expand(1, 3, height, width), torch.ones(1, 1, height, width)
    if settings.init_image is not None:
        pixels = to_tensor(settings.init_image, settings.size) * 2 - 1
    if settings.mask is not None:
        mask = torch.from_numpy(np.array(settings.mask.resize(settings.size)) >= 128).float()[None, None]
    return pixels, mask


def with_kept_pixels(picture: Image.Image, settings: Settings) -> Image.Image:
    """The VAE would blur what a mask keeps."""
    if settings.init_image is None or settings.mask is None:
        return picture
    original = settings.init_image.resize(settings.size, Image.Resampling.LANCZOS)
    return Image.composite(picture, original, settings.mask.resize(settings.size))

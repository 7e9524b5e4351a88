"""Makes a ControlNet's hint from a picture. The preprocessors run eagerly, on the CPU."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from sdgraph._errors import InputError
from sdgraph.api.control import PREPROCESSORS, RESIZES, UNION_TYPES, ControlOptions, split_preprocessor
from sdgraph.api.extras import import_extra
from sdgraph.api.input_pictures import resize_by_mode
from sdgraph.api.request import LARGEST_SIDE, ImageCondition, Settings
from sdgraph.host.logs import warn_once
from sdgraph.models.controlnet import ControlNet

from .pixels import to_tensor

_SMALLEST_TILE_RATE = 1.1  # A1111 doesn't shrink the picture for a smaller rate


def hint_pixels(condition: ImageCondition, settings: Settings, controlnet: ControlNet) -> Tensor:
    """Return the hint at the size of `settings`, as a batch of one in the ControlNet's channels."""
    options, size = condition.options, settings.size
    name, numbers = split_preprocessor(options.preprocessor)
    resize_mode, picture = list(RESIZES).index(options.resize), condition.picture
    if name == "invert":
        picture = ImageOps.invert(picture)
    elif name == "tile" and numbers[0] >= _SMALLEST_TILE_RATE:
        width, height = (max(int(side / numbers[0]), 1) for side in picture.size)
        picture = picture.resize((width, height), Image.Resampling.BOX)
    if PREPROCESSORS[name].package:
        picture = _detected(
            resize_by_mode(picture, _at_resolution(size, options.resolution), resize_mode), name, numbers
        )
    elif resize_mode:
        picture = resize_by_mode(picture, size, resize_mode)
    pixels = to_tensor(picture.convert("L") if controlnet.hint_encoder.conv_in.in_channels == 1 else picture, size)
    if name == "inpaint":
        mask = resize_by_mode(options.mask, size, resize_mode) if options.mask else settings.mask
        assert mask is not None
        # ControlNet 1.1's inpaint model was trained with -1 under the mask, and the union model with black.
        pixels = pixels.masked_fill(to_tensor(mask, size) >= 0.5, 0.0 if controlnet.union else -1.0)
    elif options.preprocessor == "auto" and "inpaint" in controlnet.name.lower():
        warn_once(f"{controlnet.name} has nothing to inpaint without a mask; pass --control_mask, or img2img's --mask")
    return pixels.flip(1) if controlnet.is_bgr else pixels


def union_type(options: ControlOptions, controlnet: ControlNet) -> int | None:
    """Return the index of the union ControlNet's task embedding, or None if the hint has no type."""
    if controlnet.union is None:
        if options.type in UNION_TYPES:
            warn_once(f"{controlnet.name} is not a union ControlNet, so the type {options.type} changes nothing")
        return None
    kind = options.type
    if kind == "auto":
        kind = PREPROCESSORS[split_preprocessor(options.preprocessor)[0]].union_type or "none"
    if kind == "none":
        return None
    known = list(UNION_TYPES)[: len(controlnet.union.task_embedding)]
    if kind not in known:
        raise InputError(f"{controlnet.name} has no type {kind}, only {', '.join(known)}; use its ProMax version")
    return known.index(kind)


def _at_resolution(size: tuple[int, int], resolution: int) -> tuple[int, int]:
    factor = min(resolution / min(size), LARGEST_SIDE / max(size)) if resolution else 1
    return max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)


def _detected(picture: Image.Image, name: str, numbers: list[float]) -> Image.Image:
    if name == "canny":
        edges = import_extra("cv2", "the canny preprocessor").Canny(np.asarray(picture), *map(int, numbers))
        return Image.fromarray(edges).convert("RGB")
    processor, side = _aux_processor(name), max(min(picture.size), 64)
    keywords: dict[str, Any] = dict(zip((number.name for number in PREPROCESSORS[name].numbers), numbers, strict=True))
    keywords |= {"detect_resolution": side, "image_resolution": side, "output_type": "pil"}
    return processor.processor(picture, **processor.params, **keywords).convert("RGB")


@functools.lru_cache(maxsize=4)
def _aux_processor(name: str) -> Any:
    """Load one of controlnet_aux's networks, which downloads its weights from the Hugging Face hub the first time."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the import warns about detectors that we don't use
        module = import_extra("controlnet_aux.processor", f"the {name} preprocessor")
    try:
        return module.Processor(name)
    except Exception as error:  # the hub's client has several kinds of error for a failed download
        reason = " ".join(str(error).split())[:200]
        raise InputError(
            f"can't load the {name} preprocessor from lllyasviel/Annotators on the Hugging Face hub ({reason}). "
            "Check the connection, or prepare the hint with another tool"
        ) from error

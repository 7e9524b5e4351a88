"""Parses the units of A1111's ControlNet extension, which are in a request's `alwayson_scripts`.

A unit is one ControlNet or IP-Adapter with its picture. We run no preprocessors, so the client sends the finished hint.
"""

from __future__ import annotations

from typing import Any

from pydantic import AliasChoices, Field, ValidationError

from sdgraph.api.input_pictures import open_hint, open_mask, open_picture
from sdgraph.api.request import ImageCondition, condition_settings

from .a1111_fields import RequestBody, Txt2Img, check_fixed
from .a1111_img2img import Img2ImgInput, resize_by_mode
from .errors import RequestError, unsupported
from .model_store import ModelStore
from .uploads import decode_upload

MAX_UNITS = 4
MODULES = ("none", "ip-adapter-auto")

_RESIZE_MODES: dict[int | str, int] = {0: 0, 1: 1, 2: 2, "Just Resize": 0, "Crop and Resize": 1, "Resize and Fill": 2}
_RESIZE_MODES |= {"Inner Fit (Scale to Fit)": 1, "Scale to Fit (Inner Fit)": 1}
_RESIZE_MODES |= {"Outer Fit (Shrink to Fit)": 2, "Envelope (Outer Fit)": 2}
# Fields that we support at these values only.
_FIXED_VALUES: dict[str, tuple[Any, ...]] = {
    "control_mode": ("Balanced", 0, ""),
    "hr_option": ("Both", 0, ""),
    "advanced_weighting": (None, []),
    "effective_region_mask": (None, ""),
    "ipadapter_input": (None, []),
    "input_mode": ("simple", ""),
    "union_control_type": ("Unknown", "All", ""),
    **dict.fromkeys(("guessmode", "guess_mode", "use_preview_as_input"), (False,)),
}
# These fields affect only a preprocessor or the extension's own page and memory use, or need a value that is refused.
_IGNORED = frozenset(
    {"processor_res", "threshold_a", "threshold_b", "pixel_perfect", "pulid_mode", "low_vram", "lowvram", "is_ui"}
    | {"save_detected_map", "output_dir", "loopback", "generated_image", "animatediff_batch", "batch_images"}
    | {"batch_image_dir", "batch_mask_dir", "batch_input_gallery", "batch_mask_gallery", "batch_image_files"}
)
_NO_MODEL = ("", "None")
_MAX_IP_IMAGE_SIZE = (1024, 1024)  # larger pictures are shrunk; the image encoder's input is smaller still


class _Unit(RequestBody):
    enabled: bool = True
    model: str = "None"
    module: str = "none"
    image: Any = Field(None, validation_alias=AliasChoices("image", "input_image"))
    mask: Any = Field(None, validation_alias=AliasChoices("mask", "mask_image"))
    inpaint_crop_input_image: bool = True  # with inpaint_full_res, the hint is for the whole picture
    weight: float = 1.0
    resize_mode: int | str = 1
    guidance_start: float = 0.0
    guidance_end: float = Field(1.0, validation_alias=AliasChoices("guidance_end", "guidance"))


def parse_units(
    body: Txt2Img, size: tuple[int, int], img2img: Img2ImgInput | None, store: ModelStore
) -> tuple[tuple[str, ...], dict[str, Any]]:
    """Return the ControlNets' paths, and the settings for all units. `size` is the size after any hires fix."""
    paths, adapters = list[str](), store.ip_adapters()
    hints: list[ImageCondition | None] = []
    ip_images: list[ImageCondition | None] = [None] * len(adapters)
    for unit in _units(body):
        path = store.controlnets().find(unit.model, "model")
        if text := _image_of(unit):
            given = decode_upload(text, "image")
        elif img2img:
            given = img2img.picture
        else:
            raise RequestError(f"image: the unit for {path.stem} needs its prepared hint, in base64", "image")
        numbers = (unit.weight, unit.guidance_start, unit.guidance_end)
        if path in adapters:
            if ip_images[adapters.index(path)]:
                raise RequestError(
                    f"model: two units name the IP-Adapter {path.stem}, which takes one picture", "model"
                )
            (picture := open_picture(given)).thumbnail(_MAX_IP_IMAGE_SIZE)
            ip_images[adapters.index(path)] = ImageCondition(picture, *numbers)
        else:
            hint = open_hint(given)
            if img2img and text and unit.inpaint_crop_input_image:
                hint = img2img.crop_hint(hint)
            hints.append(ImageCondition(resize_by_mode(hint, size, _RESIZE_MODES[unit.resize_mode]), *numbers))
            paths.append(str(path))
    return tuple(paths), condition_settings("control", hints) | condition_settings("ip", ip_images)


def _image_of(unit: _Unit) -> str:
    """Return the unit's picture in base64, or "" if it has none.

    The extension takes a picture alone, a pair of picture and mask, an object with both, or a list of such objects.
    Its own page always sends a mask, which is blank unless the user has painted on it.
    """
    image: Any = unit.image
    mask: Any = None
    if isinstance(image, list) and len(image) == 1:
        image = image[0]
    if isinstance(image, dict):
        image, mask = image.get("image"), image.get("mask")
    elif isinstance(image, list) and len(image) == 2 and isinstance(image[0], str):
        image, mask = image
    if image and not isinstance(image, str):
        raise RequestError("image: a unit takes one prepared hint, in base64", "image")
    if any(one and open_mask(decode_upload(str(one), "mask")).getbbox() for one in (mask, unit.mask)):
        raise RequestError("mask: a unit acts on the whole picture, so its mask must be blank or left out", "mask")
    return image or ""


def _units(body: Txt2Img) -> list[_Unit]:
    units = []
    for script, given in body.alwayson_scripts.items():
        arguments = (given.get("args") if isinstance(given, dict) else given) or []
        if (given and not (isinstance(given, dict) and "args" in given)) or not isinstance(arguments, list):
            raise RequestError(f'alwayson_scripts: {script!r:.80} must be {{"args": [...]}}', "alwayson_scripts")
        if script.lower() == "controlnet":
            units += [_unit(one) for one in arguments if not (isinstance(one, dict) and one.get("enabled") is False)]
        elif arguments and arguments[0] is not False:  # a script's first argument turns it on
            raise unsupported("alwayson_scripts", script, "controlnet")
    if any(unit.enabled and unit.image and unit.model in _NO_MODEL for unit in units):
        raise RequestError("model: a ControlNet unit has an image, but names no model", "model")
    units = [unit for unit in units if unit.enabled and unit.model not in _NO_MODEL]
    if len(units) > MAX_UNITS:
        raise RequestError(
            f"alwayson_scripts: {len(units)} ControlNet units pass the limit of {MAX_UNITS}", "alwayson_scripts"
        )
    return units


def _unit(given: Any) -> _Unit:
    try:
        unit = _Unit.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise RequestError(f"alwayson_scripts: a unit's {(*problem['loc'], 'form')[0]}: {problem['msg']}") from None
    if unit.module.lower() not in ("", "none") and not unit.module.startswith(("ip-adapter-auto", "ip-adapter_clip")):
        raise unsupported("module", unit.module, '"none", with the prepared hint as the image')
    if unit.resize_mode not in _RESIZE_MODES:
        raise unsupported("resize_mode", unit.resize_mode, "Just Resize, Crop and Resize, or Resize and Fill")
    check_fixed(
        {field: value for field, value in (unit.model_extra or {}).items() if field not in _IGNORED}, _FIXED_VALUES
    )
    return unit

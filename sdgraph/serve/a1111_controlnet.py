"""Parses the units of A1111's ControlNet extension, which are in a request's `alwayson_scripts`.

A unit is one ControlNet or IP-Adapter with its picture. The worker runs its preprocessor, which A1111 calls a module.
"""

from __future__ import annotations

from typing import Any

from PIL import Image
from pydantic import AliasChoices, Field, ValidationError

from sdgraph.api import control
from sdgraph.api.input_pictures import open_hint, open_mask, open_picture, resize_by_mode
from sdgraph.api.request import ImageCondition, condition_settings

from .a1111_fields import RequestBody, Txt2Img, check_fixed
from .a1111_img2img import Img2ImgInput
from .errors import RequestError, unsupported
from .model_store import ModelStore
from .uploads import decode_upload

MAX_UNITS = 4
MODULES = (*control.LABELS.values(), "inpaint_only", "ip-adapter-auto")

_IP_MODULES = ("ip-adapter-auto", "ip-adapter_clip")
# A1111's own scripts. Its API ignores their arguments, since the request has fields for the same settings.
_BUILT_IN_SCRIPTS = ("seed", "sampler", "refiner")
# Fields that we support at these values only.
_FIXED_VALUES: dict[str, tuple[Any, ...]] = {
    "hr_option": ("Both", 0, ""),
    "advanced_weighting": (None, []),
    "effective_region_mask": (None, ""),
    "ipadapter_input": (None, []),
    "input_mode": ("simple", ""),
    **dict.fromkeys(("guessmode", "guess_mode", "use_preview_as_input"), (False,)),
}
# These fields affect only the extension's own page and memory use, or need a value that is refused.
_IGNORED = frozenset(
    {"pulid_mode", "low_vram", "lowvram", "is_ui"}
    | {"save_detected_map", "output_dir", "loopback", "generated_image", "animatediff_batch", "batch_images"}
    | {"batch_image_dir", "batch_mask_dir", "batch_input_gallery", "batch_mask_gallery", "batch_image_files"}
)
_NO_MODEL = ("", "None")
_MAX_IP_IMAGE_SIZE = (1024, 1024)  # larger pictures are shrunk; the image encoder's input is smaller still


class _Unit(RequestBody):
    enabled: bool = True
    model: str = "None"
    module: str = ""
    processor_res: float = -1
    pixel_perfect: bool = False
    threshold_a: float = -1
    threshold_b: float = -1
    control_mode: int | str = ""
    union_control_type: str = ""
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
        is_adapter = path in adapters
        options = control.from_a1111(dict(unit) | ({"module": ""} if unit.module.startswith(_IP_MODULES) else {}))
        text, mask = _pictures_of(unit)
        _check_unit(unit, options, mask, img2img, is_adapter)
        if text:
            given = decode_upload(text, "image")
        elif img2img:
            given = img2img.picture
        else:
            raise RequestError(f"image: the unit for {path.stem} needs its picture, in base64", "image")
        numbers = (unit.weight, unit.guidance_start, unit.guidance_end)
        if is_adapter:
            if ip_images[adapters.index(path)]:
                raise RequestError(
                    f"model: two units name the IP-Adapter {path.stem}, which takes one picture", "model"
                )
            (picture := open_picture(given)).thumbnail(_MAX_IP_IMAGE_SIZE)
            ip_images[adapters.index(path)] = ImageCondition(picture, *numbers)
        else:
            cropper = img2img if text and unit.inpaint_crop_input_image else None
            hint, mask = (
                _fitted(open_hint(given), size, options, cropper),
                mask and _fitted(mask, size, options, cropper),
            )
            hints.append(ImageCondition(hint, *numbers, options._replace(resize="stretch", mask=mask)))
            paths.append(str(path))
    return tuple(paths), condition_settings("control", hints) | condition_settings("ip", ip_images)


def _fitted(
    picture: Image.Image, size: tuple[int, int], options: control.ControlOptions, cropper: Img2ImgInput | None
) -> Image.Image:
    """Give a unit's picture or mask its final size now, so that no large upload waits in the queue."""
    picture = cropper.crop_hint(picture) if cropper else picture
    return resize_by_mode(picture, size, list(control.RESIZES).index(options.resize))


def _check_unit(
    unit: _Unit,
    options: control.ControlOptions,
    mask: Image.Image | None,
    img2img: Img2ImgInput | None,
    is_adapter: bool,
) -> None:
    if is_adapter and options.preprocessor not in ("auto", "none"):
        raise unsupported("module", unit.module, '"ip-adapter-auto" for an IP-Adapter')
    if is_adapter and options.mode != "balanced":
        raise unsupported("control_mode", unit.control_mode, '"Balanced" for an IP-Adapter')
    if mask and options.preprocessor != "inpaint":
        raise RequestError("mask: only the inpaint modules use a unit's mask; leave it blank, or leave it out", "mask")
    if unit.module == "inpaint_only" and (mask or not (img2img and img2img.mask)):  # it keeps the unmasked pixels
        raise unsupported("module", unit.module, '"inpaint_global_harmonious", unless img2img has the mask')


def _pictures_of(unit: _Unit) -> tuple[str, Image.Image | None]:
    """Return the unit's picture in base64, or "" if it has none; and its mask, unless that is blank.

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
        raise RequestError("image: a unit takes one picture, in base64", "image")
    masks = (open_mask(decode_upload(str(one), "mask")) for one in (unit.mask, mask) if one)
    return image or "", next((one for one in masks if one.getbbox()), None)


def _units(body: Txt2Img) -> list[_Unit]:
    units = []
    for script, given in body.alwayson_scripts.items():
        arguments = (given.get("args") if isinstance(given, dict) else given) or []
        if (given and not (isinstance(given, dict) and "args" in given)) or not isinstance(arguments, list):
            raise RequestError(f'alwayson_scripts: {script!r:.80} must be {{"args": [...]}}', "alwayson_scripts")
        if script.lower() == "controlnet":
            units += [_unit(one) for one in arguments if not (isinstance(one, dict) and one.get("enabled") is False)]
        elif script.lower() not in _BUILT_IN_SCRIPTS and _is_on(script, arguments):
            raise unsupported("alwayson_scripts", script, "controlnet")
    if any(unit.enabled and unit.image and unit.model in _NO_MODEL for unit in units):
        raise RequestError("model: a ControlNet unit has an image, but names no model", "model")
    units = [unit for unit in units if unit.enabled and unit.model not in _NO_MODEL]
    if len(units) > MAX_UNITS:
        raise RequestError(
            f"alwayson_scripts: {len(units)} ControlNet units pass the limit of {MAX_UNITS}", "alwayson_scripts"
        )
    return units


def _is_on(script: str, arguments: list[Any]) -> bool:
    """A script's first argument turns it on. "Extra options" has no such switch: each argument sets an option."""
    if not arguments or script.lower() == "extra options":
        return bool(arguments)
    first = arguments[0]
    return (first.get("enabled") if isinstance(first, dict) else first) is not False


def _unit(given: Any) -> _Unit:
    try:
        unit = _Unit.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise RequestError(f"alwayson_scripts: a unit's {(*problem['loc'], 'form')[0]}: {problem['msg']}") from None
    check_fixed(
        {field: value for field, value in (unit.model_extra or {}).items() if field not in _IGNORED}, _FIXED_VALUES
    )
    return unit

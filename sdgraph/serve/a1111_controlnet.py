"""The ControlNet extension's units, in `alwayson_scripts`. The client brings the prepared hint."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from pydantic import AliasChoices, Field, ValidationError

from sdgraph.api.input_pictures import open_hint, open_picture

from .a1111_canvas import Canvas, fitted
from .a1111_fields import Fields, Txt2Img
from .errors import Refusal, unsupported
from .model_store import ModelStore, named
from .uploads import decoded

MOST_UNITS = 4
MODULES = ("none", "ip-adapter-auto")

_RESIZE_MODES: dict[int | str, int] = {0: 0, 1: 1, 2: 2, "Just Resize": 0, "Crop and Resize": 1, "Resize and Fill": 2}
_RESIZE_MODES |= {"Inner Fit (Scale to Fit)": 1, "Scale to Fit (Inner Fit)": 1}
_RESIZE_MODES |= {"Outer Fit (Shrink to Fit)": 2, "Envelope (Outer Fit)": 2}
_ONLY: dict[str, tuple[Any, ...]] = {
    "control_mode": ("Balanced", 0, ""),
    "hr_option": ("Both", 0, ""),
    "advanced_weighting": (None, []),
    "effective_region_mask": (None, ""),
    "ipadapter_input": (None, []),
}
_LARGEST_SHOWN = (1024, 1024)  # an image encoder sees far less


class _Unit(Fields):
    enabled: bool = True
    model: str = "None"
    module: str = "none"
    image: Any = Field(None, validation_alias=AliasChoices("image", "input_image"))
    weight: float = 1.0
    resize_mode: int | str = 1
    guidance_start: float = 0.0
    guidance_end: float = Field(1.0, validation_alias=AliasChoices("guidance_end", "guidance"))


def steering(
    body: Txt2Img, size: tuple[int, int], canvas: Canvas | None, store: ModelStore
) -> tuple[tuple[str, ...], dict[str, Any]]:
    """The ControlNets' paths, and the settings for them and for the IP-Adapters. `size` is the largest pass's."""
    paths, adapters = list[str](), store.ip_adapters()
    guides: defaultdict[str, list[Any]] = defaultdict(list)
    for unit in _units(body):
        path = named(unit.model, [*store.controlnets(), *adapters], "model", "ControlNet")
        text = unit.image.get("image") if isinstance(unit.image, dict) else unit.image
        text = text[0] if isinstance(text, list) and text else text
        if not isinstance(text, str) or not text:
            if text or canvas is None:
                raise Refusal(f"image: the unit for {path.stem} needs its prepared hint, in base64", "image")
            text = None
        numbers = (unit.weight, unit.guidance_start, unit.guidance_end)
        given = canvas.picture if text is None and canvas else decoded(str(text), "image")
        if path in adapters:
            (picture := open_picture(given)).thumbnail(_LARGEST_SHOWN)
            guides["ip"] = guides["ip"] or [(None, 1.0, 0.0, 1.0)] * len(adapters)
            guides["ip"][adapters.index(path)] = (picture, *numbers)
        else:
            hint = canvas.framed(open_hint(given)) if canvas and text else open_hint(given)
            guides["control"].append((fitted(hint, size, _RESIZE_MODES[unit.resize_mode]), *numbers))
            paths.append(str(path))
    parts = ("image", "scale", "start", "end")
    columns = {kind: zip(parts, zip(*rows, strict=True), strict=True) for kind, rows in guides.items()}
    return tuple(paths), {f"{kind}_{part}": values for kind in columns for part, values in columns[kind]}


def _units(body: Txt2Img) -> list[_Unit]:
    units = []
    for script, given in body.alwayson_scripts.items():
        arguments = given.get("args") if isinstance(given, dict) else None
        arguments = arguments if isinstance(arguments, list) else []
        if script.lower() == "controlnet":
            units += [_unit(one) for one in arguments if not (isinstance(one, dict) and one.get("enabled") is False)]
        elif arguments and arguments[0] is not False:  # a script's first argument turns it on
            raise unsupported("alwayson_scripts", script, "controlnet")
    units = [unit for unit in units if unit.enabled and unit.model not in ("", "None")]
    if len(units) > MOST_UNITS:
        raise Refusal(
            f"alwayson_scripts: {len(units)} ControlNet units pass the limit of {MOST_UNITS}", "alwayson_scripts"
        )
    return units


def _unit(given: Any) -> _Unit:
    try:
        unit = _Unit.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise Refusal(f"alwayson_scripts: a unit's {(*problem['loc'], 'form')[0]}: {problem['msg']}") from None
    if unit.module.lower() not in ("", "none") and not unit.module.startswith(("ip-adapter-auto", "ip-adapter_clip")):
        raise unsupported("module", unit.module, '"none", with the prepared hint as the image')
    if unit.resize_mode not in _RESIZE_MODES:
        raise unsupported("resize_mode", unit.resize_mode, "Just Resize, Crop and Resize, or Resize and Fill")
    for field, value in (unit.model_extra or {}).items():
        if value not in _ONLY.get(field, [value]):
            raise unsupported(field, value, str(_ONLY[field][0]))
    return unit

"""The body of a page's job. It is an A1111 request, with sdgraph's own defaults and one more field."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from sdgraph.api.fields import declarations
from sdgraph.api.request import Settings

from .a1111_fields import Img2Img, Txt2Img
from .a1111_options import Options
from .a1111_request import parse_request
from .errors import RequestError
from .service import Service
from .task import GenerationRequest

_IN_THE_FORM = ("frames", "fps", "strength", "hires_scale", "hires_steps", "refiner_start")
# The settings that a picture's text may hold and that the form has no field for, by their key in that text.
OTHER_SETTINGS = {
    declared.png: (field.name, declared)
    for field, declared in declarations(Settings)
    if declared.png and not declared.open and field.name not in _IN_THE_FORM
}
# The same for the fields of `Item`, with the type of each.
VARIATION_SETTINGS = {
    "Variation seed": ("variation_seed", int),
    "Variation seed strength": ("variation_strength", float),
}


class PageTxt2Img(Txt2Img):
    other_settings: dict[str, str] = {}  # copied from a reused picture's text; see the two tables above


class PageImg2Img(PageTxt2Img, Img2Img):
    pass


def body_from_json(stored: dict[str, Any]) -> PageTxt2Img:
    return (PageImg2Img if "init_images" in stored else PageTxt2Img).model_validate(stored)


def parse_page_request(body: PageTxt2Img, service: Service) -> GenerationRequest:
    options = Options(service.store.current, service.store.initial.options.vae)
    request = parse_request(body, options, service.store, service.limits)
    # A pipeline that refuses prompt weights would, with A1111's syntax, read every bracket of a sentence as one.
    values: dict[str, Any] = {} if request.model.capabilities.follows_markup else {"prompt_syntax": "auto"}
    values |= _other_settings(body, request.settings)
    item_values = {name: values.pop(name) for name, _ in VARIATION_SETTINGS.values() if name in values}
    if "cfg_scale" not in body.model_fields_set:
        item_values["scale"] = None  # the model's default, in place of A1111's 7
    first = replace(request.first, **item_values)
    return replace(request, first=first, settings=replace(request.settings, **values))


def _other_settings(body: PageTxt2Img, settings: Settings) -> dict[str, Any]:
    """A setting of a feature that the visitor has since turned off, such as the picture to start from, is unused."""
    values: dict[str, Any] = {}
    for key, text in body.other_settings.items():
        try:
            if key in VARIATION_SETTINGS:
                name, kind = VARIATION_SETTINGS[key]
                values[name] = kind(text)
                continue
            name, declared = OTHER_SETTINGS[key]
            value = {"True": True, "False": False}[text] if declared.kind is bool else declared.kind(text)
        except (KeyError, ValueError):
            raise RequestError(f"can't follow the reused setting {key:.80}: {text:.80}", "other_settings") from None
        needed = "init_image" if declared.needs_picture else declared.needs
        if needed not in ("init_image", "hires_scale") or getattr(settings, needed) is not None:
            values[name] = declared.read(value)
    return values

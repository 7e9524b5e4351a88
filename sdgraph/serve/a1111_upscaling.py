"""The upscalers that requests may name, and the body of A1111's `extra-single-image` route."""

from __future__ import annotations

import functools
from pathlib import Path

from PIL import Image
from pydantic import Field

from sdgraph.api import a1111_names
from sdgraph.api.infotext_reading import text_of
from sdgraph.api.input_pictures import open_upright
from sdgraph.api.request import Item
from sdgraph.api.upscale_settings import UpscaleSettings
from sdgraph.api.upscalers import A1111_FILES, UPSCALERS, find_upscaler, upscaler_folders
from sdgraph.formats.weight_files import files_under

from .a1111_fields import Int64, RequestBody, check_fixed
from .a1111_options import Options
from .errors import RequestError, unsupported
from .limits import Limits
from .model_store import Listing, ModelStore
from .task import GenerationRequest
from .uploads import decode_upload

_FIXED_VALUES = dict.fromkeys(("gfpgan_visibility", "codeformer_visibility"), (0,))
_IGNORED = ("codeformer_weight", "upscale_first", "show_extras_results")  # the first two are for face restoration
_ROUNDING = 8  # A1111 rounds the sides down to multiples of this


class Upscale(RequestBody):
    image: str
    upscaler_1: str = "None"
    upscaler_2: str = "None"
    extras_upscaler_2_visibility: float = 0.0
    resize_mode: Int64 = 0
    upscaling_resize: float = Field(2.0, ge=1, le=8)
    upscaling_resize_w: Int64 = 512
    upscaling_resize_h: Int64 = 512
    upscaling_crop: bool = True


def networks(store: ModelStore) -> Listing:
    options = store.initial.options
    folders = upscaler_folders(options.upscaler_dir, options.models_dir, None)
    return Listing("upscaler", [file for folder in folders for file in files_under(Path(folder))])


def upscaler_setting(label: str, field: str, store: ModelStore) -> str:
    """Return our name for an upscaler that needs no network, or the path of a listed one."""
    if name := a1111_names.upscaler_named(label):
        return name
    listed = networks(store)
    try:
        path = listed.find(label if label in listed.names() else A1111_FILES.get(label, label), field)
    except RequestError as error:
        if error.status != 404:
            raise
        known = ", ".join([*UPSCALERS.values(), *listed.names()[:20]])
        raise unsupported(field, label, f"one of {known}; the server's --upscaler_dir adds networks") from None
    return find_upscaler(str(path), ())


def parse_upscale(body: Upscale, options: Options, store: ModelStore, limits: Limits) -> GenerationRequest:
    check_fixed({key: value for key, value in (body.model_extra or {}).items() if key not in _IGNORED}, _FIXED_VALUES)
    if body.upscaler_2 != "None" and body.extras_upscaler_2_visibility:
        raise unsupported("upscaler_2", body.upscaler_2, '"None"')
    if body.resize_mode not in (0, 1):
        raise unsupported("resize_mode", body.resize_mode, "0 (by a factor) or 1 (to a size)")
    if (upscaler := upscaler_setting(body.upscaler_1, "upscaler_1", store)).startswith("latent"):
        raise unsupported("upscaler_1", body.upscaler_1, "one that works on pixels, such as Lanczos")
    upload = decode_upload(body.image, "image")
    picture = open_upright(upload)
    size, crop = (picture.size, None) if body.upscaler_1.lower() == "none" else _sizes(body, picture.size, limits)
    limits.check("side", "the enlarged side", max(size))
    settings = UpscaleSettings(init_image=picture.convert("RGB"), width=size[0], height=size[1], upscaler=upscaler)
    alpha = picture.getchannel("A") if picture.mode == "RGBA" else None
    finish = functools.partial(_finished, alpha=alpha, crop=crop or size, text=text_of(upload))
    return GenerationRequest(options.model, settings, Item("", 0), 1, options.vae, None, postprocess=finish)


def _sizes(body: Upscale, size: tuple[int, int], limits: Limits) -> tuple[tuple[int, int], tuple[int, int] | None]:
    """Return the size to enlarge the picture to, and the size to crop it to afterwards, if any."""
    if body.resize_mode == 0:
        width, height = (max(int(side * body.upscaling_resize) // _ROUNDING, 1) * _ROUNDING for side in size)
        return (width, height), None
    wanted = body.upscaling_resize_w, body.upscaling_resize_h
    for field, side in zip(("upscaling_resize_w", "upscaling_resize_h"), wanted, strict=True):
        limits.check("side", field, side)
    factor = max(wanted[0] / size[0], wanted[1] / size[1])
    width, height = (round(side * factor) for side in size)
    return (width, height), wanted if body.upscaling_crop else None


def _finished(enlarged: Image.Image, alpha: Image.Image | None, crop: tuple[int, int], text: str) -> Image.Image:
    """Give the result the upload's transparency and parameters text, and cut out its centre."""
    picture = enlarged.copy()
    if alpha:
        picture.putalpha(alpha.resize(picture.size, Image.Resampling.LANCZOS))
    left, top = (picture.width - crop[0]) // 2, (picture.height - crop[1]) // 2
    picture = picture.crop((left, top, left + crop[0], top + crop[1]))
    picture.info = {"parameters": text}
    return picture

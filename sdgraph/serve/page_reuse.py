"""Turns a picture's parameters text into a request for the page's form, and finds what that request leaves out."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from sdgraph.api import a1111_names, control
from sdgraph.api.infotext import describe
from sdgraph.api.infotext_reading import pairs, parse
from sdgraph.api.infotext_versions import current_fields, differences_in_noise, has_unknown_version, is_img2img
from sdgraph.api.options import ModelInfo, short_name
from sdgraph.api.request import Request
from sdgraph.api.upscalers import A1111_FILES, UPSCALERS
from sdgraph.formats.locate import locate
from sdgraph.sampling.samplers import SAMPLERS
from sdgraph.sampling.schedule import SCHEDULES

from .errors import RequestError
from .page_request import OTHER_SETTINGS, VARIATION_SETTINGS
from .task import GenerationRequest

# The keys of the text that become fields of the request.
_FIELDS = {
    "Steps": "steps",
    "Frames": "frames",
    "FPS": "fps",
    "Sampler": "sampler_name",
    "Schedule type": "scheduler",
    "CFG scale": "cfg_scale",
    "Seed": "seed",
    "Denoising strength": "denoising_strength",
    "Refiner": "refiner_checkpoint",
    "Refiner switch at": "refiner_switch_at",
    "Hires upscale": "hr_scale",
    "Hires upscaler": "hr_upscaler",
    "Hires steps": "hr_second_pass_steps",
}
# The keys that become entries of the request's `override_settings`, under the names of A1111's options.
_OPTIONS = {"Model": "sd_model_checkpoint", "VAE": "sd_vae", "Clip skip": "CLIP_stop_at_last_layers"}
_UNIT_FIELDS = {
    "Model": "model",
    "Weight": "weight",
    "Guidance Start": "guidance_start",
    "Guidance End": "guidance_end",
}
_UNIT_FIELDS |= {key: name for key, (name, _) in control.TEXT_KEYS.items()}
_UNIT_KEY = re.compile(r"ControlNet \d+")
_INPUTS = {"init_img": "picture to start from", "mask": "mask", "control_image": "ControlNet hint"}
# These keys change nothing in the picture, or are known only once it is made. The page compares the latter then.
_NOT_COMPARED = frozenset(
    {"Version", "sdgraph format", "User", "Batch size", "Batch pos", "Hashes", "Lora hashes", "TI hashes", "VAE hash"}
    | {"Model hash", "File hashes", "Precision", "Backend", "Embeddings", "Input hashes"}
)


def request_from(text: str) -> dict[str, Any]:
    """Return the request that the text describes. It lacks the input pictures, of which the text has only hashes."""
    read, fields = parse(text), _fields_of(text)
    request: dict[str, Any] = {"prompt": read.prompt, "negative_prompt": read.negative_prompt}
    request |= {name: fields[key] for key, name in _FIELDS.items() if key in fields}
    request["override_settings"] = {name: fields[key] for key, name in _OPTIONS.items() if key in fields}
    for key, names in (("Size", ("width", "height")), ("Hires resize", ("hr_resize_x", "hr_resize_y"))):
        request |= zip(names, fields[key].split("x") if key in fields else (), strict=False)
    if "Hires resize" in fields:
        request.pop("hr_scale", None)
    request["enable_hr"] = _has_hires(fields)
    request["init_images"] = [None] if is_img2img(fields) else []  # None: the user must give the picture
    request["has_mask"] = "mask" in _input_hashes(fields) or "Mask blur" in fields
    units = [pairs(value) for key, value in fields.items() if _UNIT_KEY.fullmatch(key)]
    arguments = [
        {name: _without_hash(unit[key]) for key, name in _UNIT_FIELDS.items() if key in unit} for unit in units
    ]
    request["alwayson_scripts"] = {"controlnet": {"args": arguments}}
    others = {key: fields[key] for key in (*OTHER_SETTINGS, *VARIATION_SETTINGS) if key in fields}
    # The page reads prompts and counts img2img steps as A1111 does, unless `other_settings` says otherwise.
    if "sdgraph format" in fields:  # our own text leaves out our defaults, which differ from those
        others = {"Prompt syntax": "auto"} | others
        others = {"Img2img steps": "original"} | others if is_img2img(fields) else others
    request["other_settings"] = {key: value for key, value in others.items() if value != "a1111"}
    return request


def differences(text: str, request: GenerationRequest) -> list[str]:
    """Return, in words, each thing that the picture with this text had and the request doesn't, or the reverse."""
    wanted, made = _fields_of(text), _text_fields_for(request)
    keys, found = dict.fromkeys([*wanted, *made]), list[str]()
    if "sdgraph format" not in wanted:
        # Another program's text lists other defaults than ours, so only the keys that it has are compared.
        keys = dict.fromkeys(wanted)
        if request.model.capabilities.settings is None and wanted.get("Schedule type") in SCHEDULES.values():
            del keys["Schedule type"]  # the form has it, though our text leaves out a sampler's own schedule
        found += differences_in_noise(wanted)
        made = {"Clip skip": "1"} | made
    if wanted.get("Sampler", "").endswith("Scheduler") and not request.model.info:
        del keys["Sampler"]  # diffusers' scheduler comes with the model, and is known only once that is loaded
    for key in keys:
        before, now = wanted.get(key), made.get(key)
        # The page passes its other settings on as they are. A strength counts only once the request has its picture.
        is_followed = key in OTHER_SETTINGS or (key == "Denoising strength" and "Input hashes" not in made)
        if key not in _NOT_COMPARED and not is_followed and not _is_same(before, now):
            found.append(f"it had {key}: {before or 'none':.200}" + (f", not {now:.200}" if now else ""))
    if request.model.hash and wanted.get("Model") == made["Model"]:
        found += [] if wanted.get("Model hash") in (None, request.model.hash) else ["its model's file was another"]
    return found + _different_inputs(wanted, made)


def _different_inputs(wanted: dict[str, str], made: dict[str, str]) -> list[str]:
    before, now = _input_hashes(wanted), _input_hashes(made)
    if "init_img" not in before and is_img2img(wanted):  # the text has no hashes to compare
        return [f"it had a {_INPUTS['init_img']}" + ", perhaps another" * ("init_img" in now)]
    names = [name for name in before if before[name] != now.get(name)]
    return [f"it had {'another' if name in now else 'a'} {_INPUTS.get(name, name)}" for name in names]


def _fields_of(text: str) -> dict[str, str]:
    """Return the text's fields. Another program's names for a sampler, a schedule and an upscaler become ours."""
    fields = parse(text).fields
    if not fields:
        raise RequestError("That picture holds no settings. To redraw it, use Start from a picture.")
    version = fields.get("sdgraph format")
    if has_unknown_version(fields):
        raise RequestError(f"That picture's settings have format {version:.20}, from a newer sdgraph.")
    fields = current_fields(fields)
    if version:
        return _with_sorted_controlnets(fields)
    schedule = a1111_names.schedule_named(fields.get("Schedule type", ""))
    if sampler := a1111_names.sampler_named(fields.get("Sampler", "")):
        fields["Sampler"], schedule = SAMPLERS[sampler[0]].label, sampler[1] or schedule
    if schedule == a1111_names.AUTOMATIC:
        fields.pop("Schedule type", None)
    elif schedule:
        fields["Schedule type"] = SCHEDULES[schedule]
    if upscaler := a1111_names.upscaler_named(fields.get("Hires upscaler", "")):
        fields["Hires upscaler"] = UPSCALERS[upscaler]
    elif fields.get("Hires upscaler") in A1111_FILES:
        fields["Hires upscaler"] = A1111_FILES[fields["Hires upscaler"]]
    return fields | {key: _without_hash(fields[key]) for key in ("Refiner", "VAE") if key in fields}


def _text_fields_for(request: GenerationRequest) -> dict[str, str]:
    """Return the fields of the text that the request's first picture would get."""
    model = request.model
    # The demo model's spec stands in for that of a model that isn't loaded yet. It only supplies defaults, and the page
    # has sent a value for each of those.
    spec = locate(None, None).spec
    assert spec
    info = replace(
        model.info or ModelInfo.of(spec, model.path, model.options),
        controlnets=tuple(map(short_name, request.controlnets)),
        refiner=request.refiner and short_name(request.refiner),
        vae=request.vae and short_name(request.vae),
    )
    first = request.first if request.first.scale is not None else replace(request.first, scale=info.defaults.scale)
    describe([picture := Image.new("RGB", (1, 1))], Request((first,), request.settings), info)
    return _with_sorted_controlnets(parse(picture.info["parameters"]).fields)


def _with_sorted_controlnets(fields: dict[str, str]) -> dict[str, str]:
    """In our text a ControlNet's number is its index among those that the worker had loaded, which changes nothing."""
    units = sorted(fields.pop(key) for key in list(fields) if _UNIT_KEY.fullmatch(key))
    return fields | {f"ControlNet {number}": unit for number, unit in enumerate(units)}


def _is_same(before: str | None, now: str | None) -> bool:
    try:
        return float(before or "") == float(now or "")
    except ValueError:
        return before == now


def _has_hires(fields: dict[str, str]) -> bool:
    return any(key.startswith("Hires") for key in fields)


def _input_hashes(fields: dict[str, str]) -> dict[str, list[str]]:
    hashes = dict[str, list[str]]()
    for name, value in sorted(re.findall(r"(\w+): (\w+)", fields.get("Input hashes", ""))):
        hashes.setdefault(name, []).append(value)
    return hashes


def _without_hash(name: str) -> str:
    """A1111 names a file as in "canny [d14c016b]" or "anime.vae.safetensors", and our menus by its stem."""
    name = re.sub(r" \[\w+\]$", "", name)
    return Path(name).stem if name.endswith((".safetensors", ".ckpt", ".pt")) else name

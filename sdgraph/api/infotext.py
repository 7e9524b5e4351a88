"""The `parameters` text that A1111 and most picture viewers read from a PNG."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from sdgraph._version import __version__
from sdgraph.formats.weight_files import SUFFIXES
from sdgraph.sampling.samplers import SAMPLERS
from sdgraph.sampling.schedule import SCHEDULES

from .control import as_text_fields
from .fields import declarations
from .notes import Notes, notes_of
from .options import ModelInfo, short_name
from .request import Request, Settings
from .upscalers import upscaler_label

FORMAT = 4


def describe(pictures: Sequence[Image.Image], request: Request, info: ModelInfo) -> None:
    """Set `info["parameters"]` on each picture of a resolved request."""
    inputs = {"Input hashes": _input_hashes(request.settings) or None}
    for index, picture in enumerate(pictures):
        item, notes = request.items[index], notes_of(picture)
        fields = _fields(request, index, info, notes) | inputs
        fields |= {"Embeddings": notes.embeddings or None, "File hashes": _file_hashes(notes, info) or None}
        fields |= {"sdgraph format": FORMAT, "Version": f"sdgraph {__version__}"}
        negative = [f"Negative prompt: {item.negative_prompt}"] if item.negative_prompt else []
        picture.info["parameters"] = "\n".join([str(item.prompt), *negative, _pairs(fields)])


def sampler_label(settings: Settings, info: ModelInfo | None) -> str | None:
    if settings.sampler:
        return SAMPLERS[settings.sampler].label
    return info.capabilities.scheduler if info else None


def _fields(request: Request, index: int, info: ModelInfo, notes: Notes) -> dict[str, Any]:
    item = request.items[index]
    settings = replace(request.settings, tiled_vae=True) if notes.tiled_vae else request.settings
    fields = {
        "Steps": settings.steps,
        "Sampler": sampler_label(settings, info),
        **_schedule(settings),
        "CFG scale": item.scale,
        "Seed": request.stream[0] if request.stream else item.seed,
        "Size": "{}x{}".format(*settings.size),
        "Model hash": notes.loaded.get(info.path),
        "Model": info.name,
        "Variation seed": item.second_seed if item.variation_strength else None,
        "Variation seed strength": item.variation_strength or None,
        "Denoising strength": settings.hires_strength if settings.hires_scale else None,
        "Clip skip": settings.clip_skip or info.clip_skip,
        "RNG": "CPU",
        "Eta DDIM": None,  # fixes this key's position in the text; the loop below sets its value
        "Seed stream": request.stream and f"batch {request.stream[1]} of size {request.batch_size} place {index}",
        "Loras": _lora_names((*info.loras, *request.loras)),
        "Refiner loras": _lora_names(info.refiner_loras),
        "Precision": notes.precision or info.precision,
        "Backend": "eager" if notes.ran_eagerly else None,
        "Noise Schedule": "Zero Terminal SNR" if info.zero_snr else None,
        "Hires upscaler": upscaler_label(settings.hires_upscaler) if settings.hires_scale else None,
        "Refiner": info.refiner if settings.refiner_start != 1 else None,
        "VAE": info.vae,
        "Hires resize": settings.hires_size and "{}x{}".format(*settings.hires_size[::-1]),
    }
    for field, declared in declarations(settings):
        if declared.png and (value := getattr(settings, field.name)) != field.default:
            fields[declared.png] = value
    if settings.refiner_start == 1:
        del fields["Refiner switch at"]
    for label, kind, names in (("ControlNet", "control", info.controlnets), ("IP-Adapter", "ip", info.ip_adapters)):
        for number, condition in enumerate(settings.image_conditions(kind)):
            if condition:
                unit = {"Model": names[number], "Weight": condition.scale}
                unit |= {"Guidance Start": condition.start, "Guidance End": condition.end}
                fields[f"{label} {number}"] = _pairs(unit | as_text_fields(condition.options))
    return fields


def _lora_names(loras: Sequence[tuple[str, float]]) -> list[str] | None:
    return [f"{Path(path).stem}:{strength:.10g}" for path, strength in loras] or None


def _file_hashes(notes: Notes, info: ModelInfo) -> list[str]:
    """Return "name: hash" for each weight file that is not part of the model itself, such as a LoRA."""
    extra = {path: value for path, value in notes.files.items() if not Path(path).is_relative_to(info.path or "?")}
    return [f"{short_name(path)}: {value}" for path, value in extra.items() if Path(path).suffix in SUFFIXES]


def _input_hashes(settings: Settings) -> list[str]:
    """Return "flag: hash of the pixels" for each input picture."""
    hashes = []
    for field, declared in declarations(settings):
        value = getattr(settings, field.name) if declared.open else None
        pictures = value if isinstance(value, tuple) else [value]
        hashes += [f"{declared.flag_name}: {pixel_hash(picture)}" for picture in pictures if picture is not None]
    return hashes


def pixel_hash(picture: Image.Image) -> str:
    return hashlib.sha256(picture.tobytes()).hexdigest()[:10]


def _schedule(settings: Settings) -> dict[str, Any]:
    if isinstance(settings.schedule, tuple):
        return {"Sigmas": settings.schedule}
    a1111_default_differs = settings.sampler and SAMPLERS[settings.sampler].a1111_schedule
    return {"Schedule type": SCHEDULES.get(settings.schedule or ("uniform" if a1111_default_differs else ""))}


def _pairs(fields: dict[str, Any]) -> str:
    return ", ".join(f"{key}: {_quoted(value)}" for key, value in fields.items() if value is not None)


def _quoted(value: object) -> str:
    text = ", ".join(map(str, value)) if isinstance(value, (list, tuple)) else str(value)
    return json.dumps(text, ensure_ascii=False) if any(mark in text for mark in ',:\n"') else text

"""The `parameters` text that A1111 and most picture viewers read from a PNG."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from sdgraph._version import __version__
from sdgraph.sampling.samplers import SAMPLERS
from sdgraph.sampling.schedule import SCHEDULES

from .fields import declarations
from .options import ModelInfo
from .request import UPSCALERS, Request, Settings

FORMAT = 1
EMBEDDINGS = "embeddings"  # in a picture's `info`, from the pipeline: the names that its prompts used


def describe(pictures: Sequence[Image.Image], request: Request, info: ModelInfo, model_hash: str | None = None) -> None:
    """Give each picture of a resolved request its text."""
    for index, picture in enumerate(pictures):
        item, fields = request.items[index], _fields(request, index, info, model_hash)
        fields["Embeddings"] = picture.info.pop(EMBEDDINGS, None) or None
        fields |= {"sdgraph format": FORMAT, "Version": f"sdgraph {__version__}"}
        negative = [f"Negative prompt: {item.negative_prompt}"] if item.negative_prompt else []
        picture.info["parameters"] = "\n".join([str(item.prompt), *negative, _pairs(fields)])


def sampler_label(settings: Settings, info: ModelInfo | None) -> str | None:
    if settings.sampler:
        return SAMPLERS[settings.sampler].label
    return info.stock.scheduler if info and info.stock else None


def _fields(request: Request, index: int, info: ModelInfo, model_hash: str | None) -> dict[str, Any]:
    item, settings = request.items[index], request.settings
    known = {
        "Steps": settings.steps,
        "Sampler": sampler_label(settings, info),
        **_schedule(settings),
        "CFG scale": item.scale,
        "Seed": request.stream[0] if request.stream else item.seed,
        "Size": "{}x{}".format(*settings.size),
        "Model hash": model_hash,
        "Model": info.name,
        "Denoising strength": settings.hires_strength if settings.hires_scale else None,
        "Clip skip": info.clip_skip if (info.clip_skip or 1) > 1 else None,
        "RNG": "CPU",
        "Eta DDIM": None,  # it is declared, and only holds its place here
        "Seed stream": request.stream and f"batch {request.stream[1]} of size {request.batch_size} place {index}",
        "Loras": [f"{Path(path).stem}:{strength:g}" for path, strength in (*info.loras, *request.loras)] or None,
        "Precision": info.precision,
        "Noise Schedule": "Zero Terminal SNR" if info.zero_snr else None,
        "Hires upscaler": UPSCALERS[settings.hires_upscaler] if settings.hires_scale else None,
        "Refiner": info.refiner,
    }
    for field, declared in declarations(settings):
        if declared.png and (value := getattr(settings, field.name)) != field.default:
            known[declared.png] = value
    for label, kind, names in (("ControlNet", "control", info.controlnets), ("IP-Adapter", "ip", info.ip_adapters)):
        for number, guide in enumerate(settings.guides(kind)):
            if guide:
                span = {"Guidance Start": guide.start, "Guidance End": guide.end}
                known[f"{label} {number}"] = _pairs({"Model": names[number], "Weight": guide.scale, **span})
    return known


def _schedule(settings: Settings) -> dict[str, Any]:
    if isinstance(settings.schedule, tuple):
        return {"Sigmas": settings.schedule}
    names_uniform = settings.sampler and SAMPLERS[settings.sampler].names_uniform
    return {"Schedule type": SCHEDULES.get(settings.schedule or ("uniform" if names_uniform else ""))}


def _pairs(fields: dict[str, Any]) -> str:
    return ", ".join(f"{key}: {_quoted(value)}" for key, value in fields.items() if value is not None)


def _quoted(value: object) -> str:
    text = ", ".join(map(str, value)) if isinstance(value, (list, tuple)) else str(value)
    return json.dumps(text, ensure_ascii=False) if any(mark in text for mark in ',:\n"') else text

"""The `parameters` text that A1111 and most picture viewers read from a PNG."""

from __future__ import annotations

import json
from pathlib import Path

from sdgraph._version import __version__
from sdgraph.sampling.samplers import SAMPLERS

from .fields import declarations
from .options import ModelInfo
from .request import Request

FORMAT = 1


def parameters_text(request: Request, index: int, info: ModelInfo, model_hash: str | None = None) -> str:
    """Describe one picture of a resolved request."""
    item, settings = request.items[index], request.settings
    loras = [f"{Path(path).stem}:{strength:g}" for path, strength in (*info.loras, *request.loras)]
    sampler = SAMPLERS[str(settings.sampler)]
    known = {
        "Steps": settings.steps,
        "Sampler": sampler.label,
        "Schedule type": "Karras" if settings.karras else "Uniform" if sampler.karras_is_assumed else None,
        "CFG scale": item.scale,
        "Seed": request.stream[0] if request.stream else item.seed,
        "Size": "{}x{}".format(*settings.size),
        "Model hash": model_hash,
        "Model": info.name,
        "Denoising strength": None,  # these two are declared, and only hold their places here
        "Clip skip": info.clip_skip if (info.clip_skip or 1) > 1 else None,
        "RNG": "CPU",
        "Eta DDIM": None,
        "Seed stream": request.stream and f"batch {request.stream[1]} of size {request.batch_size} place {index}",
        "Loras": ", ".join(loras) or None,
        "Precision": info.precision,
    }
    for field, declared in declarations(settings):
        if declared.png and (value := getattr(settings, field.name)) != field.default:
            known[declared.png] = value
    fields = known | {"sdgraph format": FORMAT, "Version": f"sdgraph {__version__}"}
    negative = [f"Negative prompt: {item.negative_prompt}"] if item.negative_prompt else []
    pairs = ", ".join(f"{key}: {_quoted(value)}" for key, value in fields.items() if value is not None)
    return "\n".join([str(item.prompt), *negative, pairs])


def _quoted(value: object) -> str:
    text = str(value)
    return json.dumps(text, ensure_ascii=False) if any(mark in text for mark in ',:\n"') else text

"""The families of transformer models that load from separate files, and how a model's other files are found.

A family is an entry of `FAMILIES`. Each of its networks also needs a kind in `contents.py`, and a builder in
`models/builders.py`. This module imports no torch.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from sdgraph._errors import InputError

from .contents import KINDS, Part, parts_in
from .spec import Defaults
from .weight_files import distinct_files, files_under, tensor_entries

log = logging.getLogger("sdgraph")

# ComfyUI's folders for each role. `unet` and `clip` are older names, which it still reads.
FOLDERS = {
    "denoiser": ("diffusion_models", "unet", "checkpoints"),
    "text encoder": ("text_encoders", "clip"),
    "VAE": ("vae",),
}
_FLAGS = {"text encoder": "--text_encoder", "VAE": "--vae"}


class Companion(NamedTuple):
    """A network that a transformer needs."""

    component: str  # its name in diffusers' pipeline
    kind: str
    usual_file: str
    width: int | None = None  # None if it follows from the transformer's
    layers_joined: int = 1  # the transformer takes this many of a text encoder's hidden states, side by side

    def width_for(self, transformer: Part) -> int:
        return self.width or transformer.width // self.layers_joined


@dataclass(frozen=True)
class Family:
    label: str
    pipeline: str  # diffusers' class. Its classes for img2img and inpainting are found by their names.
    companions: tuple[Companion, ...]
    defaults: Defaults
    scheduler: Mapping[str, Any]  # the settings of its FlowMatchEulerDiscreteScheduler
    vae: Mapping[str, Any] = field(default_factory=dict)  # the VAE's settings that its file doesn't show
    keywords: Mapping[str, Any] = field(default_factory=dict)  # for every call of the pipeline
    editing_pipeline: str | None = None  # the class that takes reference pictures, if `pipeline` doesn't


_AE = Companion("vae", "vae", "ae.safetensors", 16)
_AE_SETTINGS = {"scaling_factor": 0.3611, "shift_factor": 0.1159}
_FLUX_COMPANIONS = (
    Companion("text_encoder", "clip", "clip_l.safetensors", 768),
    Companion("text_encoder_2", "t5", "t5xxl_fp16.safetensors"),
    _AE,
)
_DYNAMIC_SHIFT = {"use_dynamic_shifting": True}

# The keys are kinds of transformer. Step counts and scales are those of ComfyUI's templates. Where a distilled model
# has the keys of its base model, they are the distilled one's.
FAMILIES = {
    "flux": Family(
        "FLUX.1 dev",
        "FluxPipeline",
        _FLUX_COMPANIONS,
        Defaults(1024, 3.5, "euler", steps=20),
        _DYNAMIC_SHIFT,
        _AE_SETTINGS,
        editing_pipeline="FluxKontextPipeline",
    ),
    "flux_schnell": Family(
        "FLUX.1 schnell",
        "FluxPipeline",
        _FLUX_COMPANIONS,
        Defaults(1024, None, "euler", steps=4),
        {"shift": 1.0},
        _AE_SETTINGS,
        {"max_sequence_length": 256},
    ),
    "flux2_klein": Family(
        "FLUX.2 klein",
        "Flux2KleinPipeline",
        (
            Companion("text_encoder", "qwen3", "qwen_3_4b.safetensors or qwen_3_8b.safetensors", layers_joined=3),
            Companion("vae", "flux2_vae", "flux2-vae.safetensors", 32),
        ),
        Defaults(1024, 1.0, "euler", steps=4),
        _DYNAMIC_SHIFT,
    ),
    "z_image": Family(
        "Z-Image",
        "ZImagePipeline",
        (Companion("text_encoder", "qwen3", "qwen_3_4b.safetensors"), _AE),
        Defaults(1024, 0.0, "euler", steps=8),
        {"shift": 3.0},
        _AE_SETTINGS,
    ),
    "qwen_image": Family(
        "Qwen-Image",
        "QwenImagePipeline",
        (
            Companion("text_encoder", "qwen2_vl", "qwen_2.5_vl_7b_fp8_scaled.safetensors"),
            Companion("vae", "wan_vae", "qwen_image_vae.safetensors", 16),
        ),
        Defaults(1328, 4.0, "euler", steps=20),
        _DYNAMIC_SHIFT | {"max_image_seq_len": 8192, "max_shift": 0.9, "shift_terminal": 0.02},
    ),
}


def transformer_in(path: Path) -> Part | None:
    """The file's transformer, if it is of one of the families."""
    return next((part for part in parts_in(path) if part.kind in FAMILIES), None)


def family_of(transformer: Part) -> Family:
    has_guidance = f"{transformer.prefix}guidance_in.in_layer.weight" in tensor_entries(transformer.path)
    return FAMILIES["flux_schnell" if transformer.kind == "flux" and not has_guidance else transformer.kind]


def describe(kind: str, width: int) -> str:
    return f"{KINDS[kind].label} " + (
        f"with {width} latent channels" if KINDS[kind].role == "VAE" else f"of width {width}"
    )


def find_companions(transformer: Part, given: Sequence[Path], models_dir: Path | None = None) -> dict[str, Part]:
    """Choose the network for each component: from the given files, else the transformer's own, else `models_dir`."""
    family, chosen = family_of(transformer), dict[str, Part]()
    for companion in family.companions:
        wanted, role = (companion.kind, companion.width_for(transformer)), KINDS[companion.kind].role
        found = _matching(given, wanted) or _matching([transformer.path], wanted)
        if not found and models_dir:
            found = _matching(files_in(models_dir, role), wanted)
        if len(found) > 1:
            names = ", ".join(str(part.path) for part in found[:8])
            raise InputError(f"several files hold {describe(*wanted)}: {names}. Pass the right one with {_FLAGS[role]}")
        if found:
            chosen[companion.component] = found[0]
    for path in given:
        if path not in {part.path for part in chosen.values()}:
            held = " and ".join(describe(*part[:2]) for part in parts_in(path)) or "no network that sdgraph knows"
            raise InputError(f"{path} holds {held}. {family.label} needs {_needs(transformer, family.companions)}")
    if lacking := [companion for companion in family.companions if companion.component not in chosen]:
        where = f"There is none in {models_dir}" if models_dir else "Or pass ComfyUI's models folder as --models_dir"
        raise InputError(
            f"{transformer.path} is {family.label}, and also needs {_needs(transformer, lacking)}. {where}"
        )
    return chosen


def _needs(transformer: Part, companions: Sequence[Companion]) -> str:
    return "; ".join(
        f"{describe(one.kind, one.width_for(transformer))} ({_FLAGS[KINDS[one.kind].role]} {one.usual_file})"
        for one in companions
    )


def files_in(models_dir: Path, role: str) -> list[Path]:
    """The weight files in those of ComfyUI's folders that hold networks of this role."""
    found = [file for folder in FOLDERS[role] for file in files_under(models_dir / folder)]
    return [file for file in distinct_files(found) if _is_readable(file)]


def _is_readable(path: Path) -> bool:
    try:
        parts_in(path)
    except InputError as error:  # such as a download that is still running
        log.debug("skipping a file: %s", error)
        return False
    return True


def _matching(paths: Sequence[Path], wanted: tuple[str, int]) -> list[Part]:
    return [part for path in dict.fromkeys(paths) for part in parts_in(path) if part[:2] == wanted]

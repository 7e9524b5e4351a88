"""Finds the files that a transformer needs beside its own: text encoders, VAEs and the like. It imports no torch."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

from sdgraph._errors import InputError

from .contents import KINDS, Part, parts_in
from .families import Companion, family_of
from .weight_files import distinct_files, files_under

log = logging.getLogger("sdgraph")

# ComfyUI's folders for each role. `unet` and `clip` are older names, which it still reads.
FOLDERS = {
    "denoiser": ("diffusion_models", "unet", "checkpoints"),
    "text encoder": ("text_encoders", "clip"),
    "image encoder": ("clip_vision",),
    "VAE": ("vae",),
    "audio VAE": ("vae",),
}
FLAGS = {
    "text encoder": "--text_encoder",
    "image encoder": "--image_encoder",
    "VAE": "--vae",
    "audio VAE": "--audio_vae",
}


def describe(kind: str, width: int | None) -> str:
    label = KINDS[kind].label
    if width is None:
        return label
    return f"{label} with {width} latent channels" if KINDS[kind].role == "VAE" else f"{label} of width {width}"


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
            raise InputError(f"several files hold {describe(*wanted)}: {names}. Pass the right one with {FLAGS[role]}")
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


def second_expert(transformer: Part, path: Path | None) -> dict[str, Part]:
    """`path` is the file of `--refiner`. Wan 2.2 has one transformer for high noise, and another for low noise."""
    family = family_of(transformer)
    if path is None:
        if family.needs_second_expert:
            raise InputError(
                f"{transformer.path} is one of the two experts of {family.label}. Pass the high-noise one as --ckpt, "
                "and the low-noise one as --refiner. For a model that was merged into one file, pass that file twice"
            )
        return {}
    second = next((part for part in parts_in(path) if part[:2] == transformer[:2]), None)
    if second is None or family_of(second) is not family:
        raise InputError(f"--refiner {path} is not a transformer of {family.label}")
    return {"transformer_2": second}


def _needs(transformer: Part, companions: Sequence[Companion]) -> str:
    return "; ".join(
        f"{describe(one.kind, one.width_for(transformer))} ({FLAGS[KINDS[one.kind].role]} {one.usual_file})"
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


def _matching(paths: Sequence[Path], wanted: tuple[str, int | None]) -> list[Part]:
    parts = [part for path in dict.fromkeys(paths) for part in parts_in(path)]
    return [part for part in parts if wanted in (part[:2], (part.kind, None))]

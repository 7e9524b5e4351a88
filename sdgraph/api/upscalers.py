"""The upscalers' names, and where the file of an upscaler network such as ESRGAN is looked up."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sdgraph._errors import InputError
from sdgraph.formats.weight_files import distinct_files, files_under, sniff
from sdgraph.host.paths import user_path

from .extras import require

# Our name for each upscaler that needs no network, and A1111's.
UPSCALERS = {
    "latent": "Latent",
    "latent_nearest": "Latent (nearest-exact)",
    "latent_bicubic": "Latent (bicubic)",
    "lanczos": "Lanczos",
    "nearest": "Nearest",
}
# A1111 shows these files under other names.
A1111_FILES = {
    "R-ESRGAN 4x+": "RealESRGAN_x4plus",
    "R-ESRGAN 4x+ Anime6B": "RealESRGAN_x4plus_anime_6B",
    "R-ESRGAN 2x+": "RealESRGAN_x2plus",
    "R-ESRGAN General 4xV3": "realesr-general-x4v3",
    "R-ESRGAN General WDN 4xV3": "realesr-general-wdn-x4v3",
    "R-ESRGAN AnimeVideo": "realesr-animevideov3",
}
# The folders beside that of the checkpoints in which ComfyUI and A1111 keep upscalers.
_USUAL_FOLDERS = ("upscale_models", "ESRGAN", "RealESRGAN", "SwinIR", "DAT", "HAT")


def parse_upscaler(value: Any) -> str:
    """Return our name for an upscaler that needs no network, and any other name or path as it is."""
    if not isinstance(value, (str, os.PathLike)) or not os.fspath(value):
        raise InputError(f"an upscaler must be a name or a file, not {value!r:.80}")
    text = os.fspath(value)
    return next((name for name, label in UPSCALERS.items() if text.lower() in (name, label.lower())), text)


def upscaler_label(upscaler: str) -> str:
    return UPSCALERS.get(upscaler) or Path(upscaler).stem


def upscaler_folders(upscaler_dir: str | None, models_dir: str | None, checkpoint: Path | None) -> tuple[str, ...]:
    """Return --upscaler_dir, or else the usual folders in --models_dir and beside the checkpoint's folder."""
    if upscaler_dir:
        return (str(user_path(upscaler_dir)),)
    roots = [
        *([user_path(models_dir)] if models_dir else []),
        *(checkpoint.absolute().parents[1:2] if checkpoint else []),
    ]
    return tuple(str(root / name) for root in roots for name in _USUAL_FOLDERS)


def find_upscaler(name: str, folders: Sequence[str]) -> str:
    """Return a name from UPSCALERS as it is, and otherwise the absolute path of the network's file."""
    if name in UPSCALERS:
        return name
    found = [user_path(name)]
    if not os.path.isfile(found[0]):
        files = distinct_files([file for folder in folders for file in files_under(Path(folder))])
        wanted = {name.lower(), A1111_FILES.get(name, name).lower()}
        found = [file for file in files if wanted & {file.name.lower(), file.stem.lower()}]
        if not found:
            known = ", ".join([*UPSCALERS, *(file.stem for file in files[:20])])
            raise InputError(
                f"there is no upscaler named {name!r:.200}; pass a network's file, or its folder as --upscaler_dir, "
                f"or choose from {known}"
            )
    if len(found) > 1:
        raise InputError(f"several upscalers are named {name!r:.200}; pass one of {', '.join(map(str, found))}")
    sniff(found[0])
    require("spandrel", "an upscaler network")
    return str(found[0].absolute())
